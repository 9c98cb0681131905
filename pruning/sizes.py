"""What a model weighs, and what it computes."""

import hashlib

import torch
from safetensors.torch import save
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vitprune.core.profile import BlockShape, Layout
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.families import vit


def count_parameters(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def count_macs(model: nn.Module, input_size: tuple[int, ...]) -> int:
    """Multiply-accumulates for one image."""
    # The counter cannot see inside the CPU's fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(next(model.parameters()).new_zeros(1, *input_size))
    return counter.get_total_flops() // 2


def serialised(model: nn.Module) -> bytes:
    """The bytes of the model's safetensors file."""
    return save({name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()})


def fingerprint(model: nn.Module) -> str:
    return hashlib.sha256(serialised(model)).hexdigest()[:16]


@torch.no_grad()
def describe_layout(surgeon: Surgeon, input_size: tuple[int, ...]) -> Layout:
    stream = vit.embed(surgeon.dense, torch.zeros(1, *input_size, device=surgeon.device))
    _, tokens, width = stream.shape
    blocks = tuple(
        BlockShape(
            tokens,
            width,
            hidden=vit.ffn_output(block.mlp).in_features,
            attention_bytes=stream.itemsize * (count_parameters(block.norm1, block.attn) - width),
            gelu_bytes=stream.itemsize * (count_parameters(block.mlp) - width * (width + 1)),
        )
        for block in surgeon.blocks
    )
    return Layout(
        blocks,
        size_bytes=len(serialised(surgeon.dense)),
        live_tokens=surgeon.live_tokens,
        prefix_tokens=surgeon.dense.num_prefix_tokens,
        patch_size=vit.patch_size(surgeon.dense),
        image_size=input_size[-1] if input_size[-1] == input_size[-2] else None,
    )
