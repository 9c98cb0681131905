"""What narrowing must know of timm's plain ViT: where its heads, FFNs and embedding are."""

from typing import Any, NamedTuple

from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from vitprune.core.joint import GroupKind
from vitprune.pruning.class_attention import ClassAttention
from vitprune.pruning.families.layers import has_plain_keys, plain_linears


class WidthSite(NamedTuple):
    """Of attention, `units` counts the heads, and `reader` names the layer after them."""

    kind: GroupKind
    block: int | None = None
    units: int = 0
    reader: str = ""


def is_plain_vit(model: nn.Module) -> bool:
    return isinstance(model, VisionTransformer) and all(map(_is_plain, model.blocks))


def _is_plain(block: Any) -> bool:
    if not (type(block) is Block and has_plain_keys(block.attn) and plain_linears(block.mlp)):
        return False
    return block.attn.gate is None and isinstance(block.attn.norm, nn.Identity)


def width_sites(model: Any) -> dict[str, WidthSite]:
    """By the layer that writes each."""
    if not is_plain_vit(model):
        return {}
    sites = {"patch_embed.proj": WidthSite("embedding")}
    for index, block in enumerate(model.blocks):
        name = f"blocks.{index}"
        sites[f"{name}.attn.qkv"] = WidthSite("heads", index, block.attn.num_heads, f"{name}.attn.proj")
        sites[f"{name}.mlp.fc1"] = WidthSite("ffn", index)
    return sites


def settle_widths(model: Any) -> None:
    """Brings the sizes that timm keeps beside the weights in line with them."""
    for module in model.modules():
        if isinstance(module, Attention):
            module.attn_dim = module.proj.in_features
            module.num_heads = module.attn_dim // module.head_dim
        elif isinstance(module, ClassAttention):
            module.heads = module.proj.in_features // module.head_dim
    if isinstance(model, VisionTransformer):
        model.embed_dim = model.num_features = model.head_hidden_size = len(model.patch_embed.proj.weight)
