"""Attention in the form that each runtime computes fastest, in place of the operators that it exports to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from onnx import ModelProto, NodeProto
from timm.layers import Attention
from torch import Tensor, nn
from torch.nn import functional

DOMAIN, FUSED = "com.microsoft", "MultiHeadAttention"

# From a layer, its projected queries, keys and values, and any bias of the keys, to the heads' outputs.
AttentionForm = Callable[[Any, Tensor, Tensor | None], Tensor]


@contextmanager
def attention_as(form: AttentionForm, model: nn.Module) -> Iterator[None]:
    """Makes each plain attention layer of the model compute in this form, for the tracer to record."""
    layers = [each for each in model.modules() if _is_plain(each)]
    for layer in layers:
        vars(layer).update(forward=partial(_forward, layer), fused_kernel=partial(form, layer))
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"], vars(layer)["fused_kernel"]


def fused_operator(layer: Any, projected: Tensor, key_bias: Tensor | None) -> Tensor:
    """Computes attention as one `MultiHeadAttention` node, which only onnxruntime has."""
    # The kernel wants a row of the bias for each query.
    biases = [] if key_bias is None else [key_bias + torch.zeros(int(projected.shape[1]), 1)]
    return _FusedAttention.apply(projected, layer.num_heads, layer.attn_dim, *biases)


def one_transpose(layer: Any, projected: Tensor, key_bias: Tensor | None) -> Tensor:
    """Computes attention with one transpose for queries, keys and values, and the scale on the scores.

    OpenVINO then fuses all from the first product to the second, and copies nothing in between.
    """
    tokens, heads = int(projected.shape[1]), layer.num_heads
    by_head = projected.reshape(-1, tokens, 3 * heads, layer.head_dim).transpose(1, 2)
    queries, keys, values = by_head.split(heads, dim=1)
    scores = queries @ keys.transpose(-1, -2) * layer.head_dim**-0.5
    mixed = (scores if key_bias is None else scores + key_bias).softmax(dim=-1) @ values
    return mixed.transpose(1, 2).reshape(-1, tokens, layer.attn_dim)


def attention_after(model: ModelProto, projection: NodeProto) -> list[NodeProto]:
    """The bias, split and fused attention nodes that follow a projection of queries, keys and values.

    There are none for the int8 kernel where a token merge reads the keys, or has given the attention a bias.
    """
    chain = [projection]
    for operator in ("Add", "Split", FUSED):
        readers = [node for node in model.graph.node if set(chain[-1].output) & set(node.input)]
        if [node.op_type for node in readers] != [operator]:
            return []
        chain += readers
    return chain[1:] if len(chain[-1].input) == len(chain[-2].output) else []


def _is_plain(layer: Any) -> bool:
    return (
        type(layer) is Attention
        and "forward" not in vars(layer)
        and getattr(layer, "gate", None) is None
        and all(isinstance(norm, nn.Identity) for norm in (layer.q_norm, layer.k_norm, layer.norm))
    )


def _forward(layer: Any, tokens: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    if is_causal or not (attn_mask is None or _is_key_bias(attn_mask)):
        return Attention.forward(layer, tokens, attn_mask, is_causal)
    return layer.proj(layer.fused_kernel(layer.qkv(tokens), attn_mask))


def _is_key_bias(mask: Tensor) -> bool:
    """Whether it is one number for each image and key, as after a token merge."""
    return mask.is_floating_point() and mask.ndim == 4 and mask.shape[1:3] == (1, 1)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, projected: Tensor, heads: int, width: int, bias: Tensor | None = None) -> Tensor:
        queries, keys, values = projected.unflatten(2, (3, heads, width // heads)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2)

    @staticmethod
    def symbolic(graph: Any, projected: Any, heads: int, width: int, bias: Any = None) -> Any:
        inputs = list(graph.op("Split", projected, axis_i=2, num_outputs_i=3, outputs=3))
        if bias is not None:
            omitted = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
            inputs += [omitted, omitted, bias]
        mixed = graph.op(f"{DOMAIN}::{FUSED}", *inputs, num_heads_i=heads)
        return mixed.setType(projected.type().with_sizes([None, None, width]))
