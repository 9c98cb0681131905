"""timm's FFN and attention layers, which the families share."""

import copy
from typing import Any

from timm.layers import Attention, Mlp
from torch import Tensor, nn

from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.class_attention import ClassAttention
from vitprune.pruning.fuse import fuse_linears, scale_outputs


class PositionalAttention(nn.Module):
    """Attention that takes its tokens' positions as a keyword argument.

    `positions` is that argument at the dense image size, and serves when a block runs outside the model.
    """

    def __init__(self, attention: nn.Module, keyword: str, positions: Tensor | None) -> None:
        super().__init__()
        self.attention, self.keyword = attention, keyword
        self.positions: Tensor | None
        self.register_buffer("positions", None if positions is None else positions.detach(), persistent=False)

    def forward(self, tokens: Tensor, attn_mask: None = None, **positions: Tensor | None) -> Tensor:
        return self.attention(tokens, **(positions or {self.keyword: self.positions}))


def open_block(block: Any, scales: tuple[Tensor | None, ...] = (), post_norm: bool = False) -> PrunedBlock:
    """`scales` are the LayerScale factors of the two branches."""
    block = copy.deepcopy(block)
    for scale, output in zip(scales, (block.attn.proj, block.mlp.fc2), strict=False):
        if scale is not None:
            scale_outputs(output, scale)
    return PrunedBlock(block.norm1, block.attn, block.norm2, block.mlp, post_norm)


def ffn_output(ffn: Any) -> nn.Linear:
    return ffn if isinstance(ffn, nn.Linear) else ffn.fc2


def plain_linears(ffn: Any) -> tuple[nn.Linear, nn.Linear] | None:
    """An FFN's two layers; None if a gate or a norm stands between them, beside the activation."""
    is_plain = type(ffn) is Mlp and isinstance(ffn.norm, nn.Identity)
    return (ffn.fc1, ffn.fc2) if is_plain else None


def fused_ffn(ffn: Any) -> nn.Linear | None:
    """The FFN without its activation, as one layer."""
    linears = plain_linears(ffn)
    return fuse_linears(*linears) if linears else None


def has_plain_keys(attention: nn.Module) -> bool:
    return type(attention) is Attention


def class_attention(attention: Any, live_tokens: int) -> nn.Module:
    """An attention layer that is right for the live tokens at least, and cheaper where it can be."""
    plain = has_plain_keys(attention) and attention.gate is None and isinstance(attention.k_norm, nn.Identity)
    return ClassAttention(attention, live_tokens) if plain else attention
