"""Mixed precision for the search and the recovery. Weights and reported figures stay in float32."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# The squared error of the features over their variance. Removing any one layer costs far more.
TOLERATED_ERROR = 2e-3
READY_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has it: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


@torch.no_grad()
def bfloat16_holds(features: Callable[[Tensor], Tensor], images: Tensor) -> bool:
    expected = features(images)
    with autocast(images.device, True):
        errors = (features(images) - expected).square().mean(dim=1)
    return bool(errors.median() < TOLERATED_ERROR * expected.var(dim=0, correction=0).mean())


@contextmanager
def autocast(device: torch.device, bfloat16: bool) -> Iterator[None]:
    """A context for the search and the recovery, whose products are in bfloat16 if that is asked for."""
    # cuDNN compiles its 16-bit attention anew for each shape, and every plan on trial brings new ones.
    attention = sdpa_kernel(READY_ATTENTION) if bfloat16 and device.type == "cuda" else nullcontext()
    # Cached casts would hide the corrections that a repair makes to the weights.
    with torch.autocast(device.type, torch.bfloat16, bfloat16, cache_enabled=False), attention:
        yield


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """A context for products whose rounding errors would add up: the residual stream's, a regression's."""
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
