"""timm's plain attention layer, run so that a token merge can read its queries and keys."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional


class Glance(NamedTuple):
    """One layer's projections before any norm, shaped (images, heads, tokens, channels)."""

    queries: Tensor
    keys: Tensor

    def heed(self, bias: Tensor | None, has_class_token: bool) -> Tensor:
        """The attention that each token gets from the class token, or else from the mean token."""
        asker = self.queries[:, :, :1] if has_class_token else self.queries.mean(dim=2, keepdim=True)
        scores = asker @ self.keys.mT / self.keys.shape[3] ** 0.5
        return (scores if bias is None else scores + bias).softmax(dim=3).mean(dim=1)[:, 0]


def attend_openly(attention: Any, inputs: Tensor, bias: Tensor | None) -> tuple[Tensor, Glance]:
    """The layer's own output. To project the keys a second time would cost much of what merging saves."""
    projected = attention.qkv(inputs).unflatten(2, (3, attention.num_heads, -1))
    queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind(0)
    dropout = attention.attn_drop.p if attention.training else 0.0
    mixed = functional.scaled_dot_product_attention(
        attention.q_norm(queries), attention.k_norm(keys), values, bias, dropout
    )
    mixed = attention.norm(mixed.transpose(1, 2).flatten(2))
    if attention.gate is not None:
        mixed = mixed * attention.gate(inputs).sigmoid()
    return attention.proj_drop(attention.proj(mixed)), Glance(queries, keys)
