"""The base of the adapters for a module that holds a transformer."""

from typing import Any

from torch import nn

from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families.base import Family


class OuterFamily(Family):
    """The blocks are those of the `inner` transformer, and the outer module may read every token."""

    def __init__(self, model: nn.Module, inner: Family) -> None:
        super().__init__(model)
        self._inner = inner

    def open_blocks(self) -> list[PrunedBlock]:
        return self._inner.open_blocks()

    def check(self) -> None:
        self._inner.check()

    @property
    def blocks(self) -> list[Any]:
        return self._inner.blocks

    @property
    def live_tokens(self) -> None:
        return None

    @property
    def prefix_tokens(self) -> int:
        return self._inner.prefix_tokens

    @property
    def patch_size(self) -> int:
        return self._inner.patch_size

    @property
    def patch_count(self) -> int:
        return self._inner.patch_count

    @property
    def norm(self) -> nn.Module:
        return self._inner.norm
