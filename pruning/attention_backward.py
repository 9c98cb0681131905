"""Attention with a fast backward pass on a CPU, where that of the fused bfloat16 kernel takes half a step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vitprune.pruning.autocast import without_autocast

# Beyond this, the attention matrices would take more memory than all other activations.
MAX_UNFUSED_TOKENS = 300


def trainable_attention(device: torch.device, bfloat16: bool) -> AbstractContextManager[object]:
    return _TrainableAttention() if bfloat16 and device.type == "cpu" else nullcontext()


class _TrainableAttention(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_attention = function is functional.scaled_dot_product_attention
        return (_attention if is_attention else function)(*args, **kwargs or {})


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Plain products where they serve, and else the fused kernel in float32."""
    is_additive = attn_mask is None or attn_mask.is_floating_point()
    if is_additive and not (dropout_p or is_causal or enable_gqa) and key.shape[-2] <= MAX_UNFUSED_TOKENS:
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        return (scores if attn_mask is None else scores + attn_mask).softmax(dim=-1) @ value
    mask = attn_mask.float() if attn_mask is not None and is_additive else attn_mask
    inputs = query.float(), key.float(), value.float()
    with without_autocast(query):
        return functional.scaled_dot_product_attention(
            *inputs, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
