"""What a model weighs, and what it computes."""

import hashlib

import torch
from safetensors.torch import save
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vitprune.core.profile import BlockShape, Layout
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import ffn_output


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


def structure(model: nn.Module) -> str:
    """Identifies all that speed depends on: the shapes and the attention heads, but not the classifier."""
    classifier = {parameter for head in adapt(model).heads for parameter in head.parameters()}
    shapes = [tuple(each.shape) for each in model.parameters() if each not in classifier]
    heads = [module.num_heads for module in model.modules() if hasattr(module, "num_heads")]
    return hashlib.sha256(ascii((sorted(shapes), heads)).encode()).hexdigest()[:16]


@torch.no_grad()
def describe_layout(surgeon: Surgeon, input_size: tuple[int, ...]) -> Layout:
    family, blocks = surgeon.family, []
    stream = family.embed(torch.zeros(1, *input_size, device=surgeon.device))
    for block in surgeon.blocks:
        stream = block.enter(stream)
        _, tokens, width = stream.shape
        attention_bytes = stream.itemsize * (count_parameters(block.norm1, block.attn) - width)
        gelu_bytes = stream.itemsize * (count_parameters(block.mlp) - width * (width + 1))
        blocks.append(
            BlockShape(tokens, width, ffn_output(block.mlp).in_features, attention_bytes, gelu_bytes)
        )
    return Layout(
        tuple(blocks),
        size_bytes=len(serialised(surgeon.dense)),
        live_tokens=surgeon.live_tokens,
        prefix_tokens=family.prefix_tokens,
        patch_size=family.patch_size,
        image_size=input_size[-1] if input_size[-1] == input_size[-2] else None,
    )
