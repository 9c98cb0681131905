"""A user's module around a transformer of a known family."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vitprune.pruning.autocast import without_autocast
from vitprune.pruning.families.base import Family, with_modules
from vitprune.pruning.families.outer import OuterFamily
from vitprune.pruning.layers import hooked


@dataclass(frozen=True)
class Wrapping:
    """The names of a module's transformer and of its last linear layer, if one follows the pooling."""

    backbone: str
    head: str | None
    input_shape: tuple[int, ...]


class WrapperFamily(OuterFamily):
    """The user's own `forward` runs around the transformer, so it may normalise, pool and project freely."""

    def __init__(self, model: Any, inner: Family) -> None:
        super().__init__(model, inner)
        self._wrapping: Wrapping = model.wrapping

    @property
    def head(self) -> nn.Module:
        return self.model.get_submodule(self._wrapping.head) if self._wrapping.head else nn.Identity()

    @property
    def pools(self) -> bool:
        # The module may transform its last layer's output in any way, so no linear refit of that holds.
        return False

    def with_blocks(self, blocks: Iterable[nn.Module], merging: bool = False) -> nn.Module:
        return self._around(self._inner.with_blocks(blocks))

    def stem(self, image_size: int | None = None) -> nn.Module:
        return self._around(self._inner.stem())

    def embed(self, images: Tensor) -> Tensor:
        def stop(inputs: Tensor, *_: object, **__: object) -> Tensor:
            raise _Embedded(self._inner.embed(inputs))

        try:
            with without_autocast(images):
                self._with_features(stop)(images)
        except _Embedded as embedded:
            return embedded.args[0]
        raise ValueError("The module does not call its transformer's forward_features.")

    def outputs(self, tokens: Tensor) -> Tensor:
        blank = tokens.new_zeros(len(tokens), *self._wrapping.input_shape)
        with without_autocast(tokens):
            return self._with_features(lambda *_, **__: self._inner.features(tokens))(blank)

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs: list[Tensor] = []
        with hooked({"head": self.head}, before=lambda _, features: inputs.append(features)):
            outputs = self.model(images).float()
        return inputs[-1].float() if inputs else outputs.reshape(len(outputs), -1), outputs

    def _around(self, backbone: nn.Module) -> nn.Module:
        return with_modules(self.model, {self._wrapping.backbone: backbone})

    def _with_features(self, forward_features: Callable[..., Tensor]) -> nn.Module:
        backbone = copy.copy(self._inner.model)
        backbone.forward_features = forward_features
        return self._around(backbone)


class _Embedded(Exception):
    """Ends the user's `forward` once the tokens are known."""
