"""The last attention layer of a model whose head reads only its class token."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional


class ClassAttention(nn.Module):
    """Attention's exact output for the first few tokens, without projecting the others.

    The key projection moves onto the queries, and the value projection comes after the weighted sum.
    The key bias shifts all of a query's scores alike, so the softmax cancels it.
    """

    def __init__(self, attention: Any, live_tokens: int) -> None:
        super().__init__()
        self.qkv, self.norm, self.proj = attention.qkv, attention.norm, attention.proj
        self.heads, self.head_dim, self.scale = attention.num_heads, attention.head_dim, attention.scale
        self.live_tokens = live_tokens

    def forward(self, tokens: Tensor, attn_mask: Tensor | None = None) -> Tensor:
        to_query, to_key, to_value = self.qkv.weight.chunk(3)
        query_bias, _, value_bias = (None,) * 3 if self.qkv.bias is None else self.qkv.bias.chunk(3)
        per_head = (self.heads, self.head_dim)

        queries = functional.linear(tokens[:, : self.live_tokens], to_query, query_bias)
        probes = _by_head(queries.unflatten(-1, per_head), to_key.unflatten(0, per_head))
        shared = tokens[:, None]
        mixed = functional.scaled_dot_product_attention(
            probes.flatten(1, 2)[:, None], shared, shared, attn_mask, scale=self.scale
        )
        mixed = mixed[:, 0].unflatten(1, (self.live_tokens, self.heads))
        values = _by_head(mixed, to_value.unflatten(0, per_head).transpose(1, 2)).flatten(2)
        return self.proj(self.norm(values if value_bias is None else values + value_bias))


def _by_head(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Each head's vectors times its matrix. onnxruntime's `Einsum` transposes the weights at each call."""
    tokens, heads, inputs = vectors.shape[1:]
    products = vectors.reshape(-1, heads, inputs).transpose(0, 1) @ matrices
    return products.transpose(0, 1).reshape(-1, tokens, heads, matrices.shape[2])
