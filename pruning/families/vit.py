"""timm's `VisionTransformer`, with pre-norm or post-norm blocks."""

import copy
from collections.abc import Iterable
from typing import Any

from timm.layers import Attention, LayerScale, Mlp
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, ResPostBlock, VisionTransformer
from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.core.plan import grid_side
from vitprune.pruning.blocks import MergingBlocks, PrunedBlock
from vitprune.pruning.class_attention import ClassAttention
from vitprune.pruning.fuse import fuse_linears, scale_outputs
from vitprune.pruning.precision import exactly

Model = VisionTransformer


def supported(model: nn.Module) -> Model:
    """The model itself, if it can be cut."""
    if not isinstance(model, VisionTransformer):
        raise InputError(
            f"ViTPrune-v0 takes timm's VisionTransformer (ViT, DeiT, DINOv2), not a {type(model).__name__}. "
            "Choose another --model."
        )
    for block in model.blocks:
        if isinstance(block, PrunedBlock):
            raise InputError("This model is already pruned. Start from the dense model.")
        # Subclasses and look-alikes wire their branches differently.
        if type(block) not in (Block, ResPostBlock):
            raise InputError(f"vitprune cannot cut a {type(block).__name__}. Choose another --model.")
    if not model.global_pool:
        raise InputError("The model pools no tokens, so it cannot classify. Set global_pool to token or avg.")
    return model


def open_block(block: Any) -> PrunedBlock:
    """An equal copy of a dense block, with its LayerScale folded into its weights."""
    block = copy.deepcopy(block)
    post_norm = type(block) is ResPostBlock
    if not post_norm:
        for scale, output in ((block.ls1, block.attn.proj), (block.ls2, block.mlp.fc2)):
            if isinstance(scale, LayerScale):
                scale_outputs(output, scale.gamma)
    return PrunedBlock(block.norm1, block.attn, block.norm2, block.mlp, post_norm)


def ffn_output(ffn: Any) -> nn.Linear:
    return ffn if isinstance(ffn, nn.Linear) else ffn.fc2


def has_plain_keys(attention: nn.Module) -> bool:
    return type(attention) is Attention


def fused_ffn(ffn: Any) -> nn.Linear | None:
    """The FFN without its activation, as one layer; None if a gate or a norm stands between the two."""
    is_plain = type(ffn) is Mlp and isinstance(ffn.norm, nn.Identity)
    return fuse_linears(ffn.fc1, ffn.fc2) if is_plain else None


def narrowed_attention(attention: Any, live_tokens: int) -> nn.Module:
    """An attention layer that is right for the live tokens at least, and cheaper where it can be."""
    plain = (
        type(attention) is Attention and attention.gate is None and isinstance(attention.k_norm, nn.Identity)
    )
    return ClassAttention(attention, live_tokens) if plain else attention


def live_tokens(model: Model) -> int | None:
    """How many leading tokens the head reads, or None if it reads them all."""
    if isinstance(model, VisionTransformerDistilled):
        return 2
    return 1 if model.global_pool == "token" and model.attn_pool is None else None


def with_blocks(model: Model, blocks: Iterable[nn.Module], merging: bool = False) -> Model:
    """A model around other blocks, that shares this one's embedding and head."""
    shell = copy.copy(model)
    shell._modules = dict(model._modules)
    shell.blocks = MergingBlocks(*blocks) if merging else nn.Sequential(*blocks)
    return shell


def stem(model: Model, image_size: int | None = None) -> Model:
    """The model without its blocks. For another image size it is a copy, with its positions resampled."""
    shell = with_blocks(model, [])
    if image_size is not None:
        grid_side(image_size, patch_size(model))
        shell = copy.deepcopy(shell)
        shell.set_input_size((image_size, image_size))
    return shell


def patch_size(model: Model) -> int:
    return model.patch_embed.patch_size[0]


def patch_count(model: Model) -> int:
    return model.patch_embed.num_patches


def embed(model: Model, images: Tensor) -> Tensor:
    """The tokens that enter the first block."""
    shell = stem(model)
    shell.norm = nn.Identity()
    with exactly(images):
        return shell.forward_features(images)


def pooled(model: Model, tokens: Tensor) -> Tensor:
    """What the head reads, given the tokens that leave the last block."""
    return model.forward_head(model.norm(tokens), pre_logits=True)


def classify(model: Model, tokens: Tensor) -> Tensor:
    with exactly(tokens):
        return model.forward_head(model.norm(tokens))


def heads(model: Model) -> list[nn.Linear]:
    """The layers whose mean output is the logits. A backbone has none."""
    layers = (model.head, getattr(model, "head_dist", None))
    return [layer for layer in layers if isinstance(layer, nn.Linear)]


def features(model: Model, images: Tensor) -> Tensor:
    return model.forward_head(model.forward_features(images), pre_logits=True)


def features_and_logits(model: Model, images: Tensor) -> tuple[Tensor, Tensor]:
    tokens = model.forward_features(images)
    with exactly(tokens):
        return model.forward_head(tokens, pre_logits=True), model.forward_head(tokens)


def unfreeze_body(model: Model) -> list[nn.Parameter]:
    """Leaves only the blocks and the head trainable. Training the embedding upsets every layer after it."""
    model.requires_grad_(False)
    for part in (model.blocks, model.norm, *heads(model)):
        part.requires_grad_()
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
