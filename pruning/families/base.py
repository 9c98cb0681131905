"""The adapter of a model family, with the defaults of most of timm's transformers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any, ClassVar

from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.pruning.autocast import without_autocast
from vitprune.pruning.blocks import MergingBlocks, PrunedBlock


class Family(ABC):
    """A dense or pruned model, seen as an embedding, a row of blocks and a head.

    Between those, tokens have the shape (images, tokens, channels).
    """

    model_types: ClassVar[tuple[type[nn.Module], ...]]
    block_types: ClassVar[tuple[type[nn.Module], ...]]
    # Whether a plan may merge tokens or shrink the image. Not where attention depends on a token's place.
    takes_settings: ClassVar[bool] = False

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def open_blocks(self) -> list[PrunedBlock]:
        """Equal copies of the dense blocks, with any LayerScale folded into their weights."""

    def check(self) -> None:
        for block in self.blocks:
            # Subclasses and look-alikes wire their branches differently.
            if type(block) not in (*self.block_types, PrunedBlock):
                raise InputError(f"vitprune cannot cut a {type(block).__name__}. Choose another --model.")
            if type(block) is not PrunedBlock and not isinstance(getattr(block.mlp, "fc2", None), nn.Linear):
                raise InputError(f"vitprune cannot cut a {type(block.mlp).__name__}. Choose another --model.")

    @property
    def blocks(self) -> list[Any]:
        return list(self.model.blocks)

    @property
    def head(self) -> nn.Module:
        """The layers after the pooling: one linear layer, a `Sequential` or the identity."""
        return self.model.head

    @property
    def heads(self) -> list[nn.Linear]:
        """The linear layers whose mean output is the logits. A backbone has none."""
        return [layer for layer in self.head.modules() if isinstance(layer, nn.Linear)][-1:]

    @property
    def pools(self) -> bool:
        return bool(self.model.global_pool)

    @property
    def live_tokens(self) -> int | None:
        """How many leading tokens the head reads, or None if it reads them all."""
        return 1 if self.model.global_pool == "token" else None

    @property
    def prefix_tokens(self) -> int:
        return self.model.num_prefix_tokens

    @property
    def patch_size(self) -> int:
        """In pixels. A hybrid's own `patch_size` counts the cells of its CNN's output."""
        return self.model.patch_embed.feat_ratio(as_scalar=False)[0]

    @property
    def patch_count(self) -> int:
        return self.model.patch_embed.num_patches

    @property
    def norm(self) -> nn.Module:
        """The norm after the last block."""
        return self.model.norm

    def with_blocks(self, blocks: Iterable[nn.Module], merging: bool = False) -> nn.Module:
        """A model around other blocks, that shares this one's embedding and head."""
        return self._with_modules(blocks=MergingBlocks(*blocks) if merging else nn.Sequential(*blocks))

    def stem(self, image_size: int | None = None) -> nn.Module:
        """The embedding and the head, without any block."""
        return self.with_blocks([])

    def embed(self, images: Tensor) -> Tensor:
        """The tokens that enter the first block."""
        with without_autocast(images):
            return self._with_modules(blocks=nn.Sequential(), norm=nn.Identity()).forward_features(images)

    def features(self, tokens: Tensor) -> Tensor:
        """What `forward_features` returns, given the tokens that leave the last block."""
        return self.norm(tokens)

    def pooled(self, tokens: Tensor) -> Tensor:
        """The input of the `heads`, given the tokens that leave the last block."""
        return self._last_layer_input(self.features(tokens))

    def outputs(self, tokens: Tensor) -> Tensor:
        """The model's output, given the tokens that leave the last block."""
        with without_autocast(tokens):
            return self.model.forward_head(self.features(tokens))

    def features_and_logits(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        # Under autocast, a stock Swin's downsampling leaves its tokens in 16 bits.
        tokens = self.model.forward_features(images).float()
        with without_autocast(tokens):
            return self._last_layer_input(tokens), self.model.forward_head(tokens)

    def trainable_parameters(self) -> list[nn.Parameter]:
        """Leaves only the blocks and the head trainable. Training the embedding shifts every later layer."""
        self.model.requires_grad_(False)
        for part in (*self.blocks, self.norm, self.head, *self.heads):
            part.requires_grad_()
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def _last_layer_input(self, features: Tensor) -> Tensor:
        features = self.model.forward_head(features, pre_logits=True)
        layers = self.head if isinstance(self.head, nn.Sequential) else ()
        for layer in takewhile(lambda each: each not in self.heads, layers):
            features = layer(features)
        return features

    def _with_modules(self, **parts: nn.Module) -> Any:
        return with_modules(self.model, parts)


def with_modules(model: nn.Module, parts: Mapping[str, nn.Module]) -> Any:
    """A shallow copy in which these submodules, by their dotted names, are replaced."""
    model = copy.copy(model)
    model._modules = model._modules.copy()
    for name, part in parts.items():
        child, _, rest = name.partition(".")
        model._modules[child] = with_modules(model.get_submodule(child), {rest: part}) if rest else part
    return model
