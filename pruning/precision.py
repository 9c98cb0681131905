"""Whether finetuning may compute in bfloat16. The weights stay in float32 either way."""

import torch
from torch import Tensor, nn

from vitprune.pruning.score import kl_divergences

# Far below what removing any one layer costs.
TOLERATED_NATS = 2e-3


def has_bfloat16(device: torch.device) -> bool:
    """Only in hardware: emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


@torch.no_grad()
def bfloat16_holds(model: nn.Module, images: Tensor) -> bool:
    if not has_bfloat16(images.device):
        return False
    with torch.autocast(images.device.type, torch.bfloat16):
        rounded = model(images)
    return bool(kl_divergences(rounded.float(), model(images)).median() < TOLERATED_NATS)
