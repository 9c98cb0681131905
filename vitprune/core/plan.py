"""What to remove from a model."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vitprune.core.errors import InputError

# The last axis runs over the 2L sites: attention 0, GELU 0, attention 1, ... True means removed.
Masks = NDArray[np.bool_]
Floats = NDArray[np.float64]

ATTENTION_SITES = np.s_[..., 0::2]
GELU_SITES = np.s_[..., 1::2]


@dataclass(frozen=True)
class Plan:
    """The blocks, counted from 0, that lose their attention layer and those that lose their GELU."""

    attention: tuple[int, ...] = ()
    gelu: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for kind in ("attention", "gelu"):
            object.__setattr__(self, kind, _sorted_blocks(kind, getattr(self, kind)))

    def __str__(self) -> str:
        attention, gelu = (",".join(map(str, blocks)) or "none" for blocks in (self.attention, self.gelu))
        return f"attention {attention}; GELU {gelu}"

    @classmethod
    def from_mask(cls, mask: Masks) -> "Plan":
        return cls(tuple(np.flatnonzero(mask[ATTENTION_SITES])), tuple(np.flatnonzero(mask[GELU_SITES])))

    def mask(self, depth: int) -> Masks:
        self.check_fits(depth)
        mask = np.zeros(2 * depth, dtype=bool)
        mask[ATTENTION_SITES][list(self.attention)] = True
        mask[GELU_SITES][list(self.gelu)] = True
        return mask

    def check_fits(self, depth: int) -> None:
        deepest = max(self.attention + self.gelu, default=-1)
        if deepest >= depth:
            raise InputError(f"The plan names block {deepest}, but this model's blocks are 0 to {depth - 1}.")


def _sorted_blocks(kind: str, blocks: Iterable[int]) -> tuple[int, ...]:
    try:
        indices = sorted(operator.index(block) for block in blocks)
    except TypeError:
        raise InputError(f"A plan's {kind} is a list of block numbers, not {blocks!r}.") from None
    if len(set(indices)) < len(indices) or min(indices, default=0) < 0:
        raise InputError(f"A plan's {kind} names each block once, counting from 0, not {indices}.")
    return tuple(indices)
