"""A model that is used for its features, under `--task features`."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from vitprune.pruning.autocast import without_autocast
from vitprune.pruning.families.outer import OuterFamily


class Backbone(nn.Module):
    """A model whose output is its features, as (images, tokens, channels). The other methods are timm's."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.num_features = model, model.num_features
        self.training = model.training

    def forward(self, images: Tensor) -> Tensor:
        features = self.forward_features(images)
        is_channels_first = features.ndim == 4 and getattr(self.model, "output_fmt", "NCHW") == "NCHW"
        return (features.permute(0, 2, 3, 1) if is_channels_first else features).flatten(1, -2)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.model.forward_features(images)

    def forward_intermediates(self, images: Tensor, *arguments: Any, **options: Any) -> Any:
        return self.model.forward_intermediates(images, *arguments, **options)


class BackboneFamily(OuterFamily):
    @property
    def head(self) -> nn.Module:
        return nn.Identity()

    def with_blocks(self, blocks: Iterable[nn.Module], merging: bool = False) -> nn.Module:
        return Backbone(self._inner.with_blocks(blocks))

    def stem(self, image_size: int | None = None) -> nn.Module:
        return Backbone(self._inner.stem())

    def embed(self, images: Tensor) -> Tensor:
        return self._inner.embed(images)

    def outputs(self, tokens: Tensor) -> Tensor:
        with without_autocast(tokens):
            return self.norm(tokens)

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, None]:
        return self.model(images), None
