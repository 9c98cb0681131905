"""onnxruntime's fused attention kernels, in place of the many operators that attention exports to."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from onnx import ModelProto, NodeProto
from timm.layers import Attention
from torch import Tensor, nn
from torch.nn import functional

DOMAIN, FUSED = "com.microsoft", "MultiHeadAttention"


@contextmanager
def fused_attention(model: nn.Module) -> Iterator[None]:
    """A context in which the tracer exports each plain attention layer as one `MultiHeadAttention` node."""
    layers = [each for each in model.modules() if _is_plain(each)]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def attention_after(model: ModelProto, projection: NodeProto) -> list[NodeProto]:
    """The bias, split and fused attention nodes that follow a projection of queries, keys and values."""
    chain = [projection]
    for operator in ("Add", "Split", FUSED):
        readers = [node for node in model.graph.node if chain[-1].output[0] in node.input]
        if [node.op_type for node in readers] != [operator]:
            return []
        chain += readers
    return chain[1:]


def _is_plain(layer: Any) -> bool:
    return (
        type(layer) is Attention
        and "forward" not in vars(layer)
        and getattr(layer, "gate", None) is None
        and all(isinstance(norm, nn.Identity) for norm in (layer.q_norm, layer.k_norm, layer.norm))
    )


def _forward(layer: Any, tokens: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    if attn_mask is not None or is_causal:
        return Attention.forward(layer, tokens, attn_mask, is_causal)
    return layer.proj(_FusedAttention.apply(layer.qkv(tokens), layer.num_heads, layer.attn_dim))


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, projected: Tensor, heads: int, width: int) -> Tensor:
        parts = projected.unflatten(2, (3, heads, width // heads)).permute(2, 0, 3, 1, 4).unbind()
        return functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)

    @staticmethod
    def symbolic(graph: Any, projected: Any, heads: int, width: int) -> Any:
        parts = graph.op("Split", projected, axis_i=2, num_outputs_i=3, outputs=3)
        mixed = graph.op(f"{DOMAIN}::{FUSED}", *parts, num_heads_i=heads)
        return mixed.setType(projected.type().with_sizes([None, None, width]))
