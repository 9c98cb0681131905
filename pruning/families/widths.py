"""The parts of a transformer that channel pruning must know: its heads, FFNs and embedding."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from timm.layers import Attention
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from vitprune.core.layout import GroupKind
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.class_attention import ClassAttention
from vitprune.pruning.families.layers import has_plain_keys
from vitprune.pruning.layers import marked


class Site(NamedTuple):
    """A block's attention layer or FFN, with its linear layers. `heads` is 0 unless heads can be removed."""

    kind: GroupKind
    block: int
    layers: list[str]
    heads: int = 0


def find_sites(blocks: Sequence[PrunedBlock], running: Collection[str], has_dead_tokens: bool) -> list[Site]:
    """The sites that can be removed. The last attention layer stays if only the class token is read."""
    sites = []
    for index, block in enumerate(blocks):
        attention: Any = block.attn
        layers, ffn = ([name for name in marked(part) if name in running] for part in (attention, block.mlp))
        is_plain = (
            has_plain_keys(attention) and attention.gate is None and isinstance(attention.norm, nn.Identity)
        )
        if not (has_dead_tokens and block is blocks[-1]):
            sites.append(Site("heads", index, layers, attention.num_heads if is_plain else 0))
        sites.append(Site("ffn", index, ffn))
    return sites


def update_sizes(model: nn.Module) -> None:
    """Sets the sizes that timm stores beside the weights to those of the weights."""
    module: Any
    for module in model.modules():
        if isinstance(module, Attention):
            module.attn_dim = module.proj.in_features
            module.num_heads = module.attn_dim // module.head_dim
        elif isinstance(module, ClassAttention):
            module.heads = module.proj.in_features // module.head_dim
        elif isinstance(module, VisionTransformer):
            width = len(module.patch_embed.proj.weight)
            module.embed_dim = module.num_features = module.head_hidden_size = width
