"""A model's size, multiply-accumulates, fingerprint and layout."""

import torch
from safetensors.torch import save
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vitprune.core.digest import digest
from vitprune.core.layout import BlockShape, Layout
from vitprune.pruning.families import adapt, has_family
from vitprune.pruning.families.layers import ffn_output
from vitprune.pruning.layers import marked
from vitprune.pruning.pruner import Pruner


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
    return digest(serialised(model))


def structure(model: nn.Module) -> str:
    """A digest of all that speed depends on: the shapes and the attention heads, but not the classifier."""
    last = adapt(model).heads if has_family(model) else list(marked(model).values())[-1:]
    classifier = {parameter for head in last for parameter in head.parameters()}
    shapes = [tuple(each.shape) for each in model.parameters() if each not in classifier]
    heads = [module.num_heads for module in model.modules() if hasattr(module, "num_heads")]
    return digest(ascii((sorted(shapes), heads)).encode())


@torch.no_grad()
def describe_layout(pruner: Pruner, input_size: tuple[int, ...]) -> Layout:
    family, blocks = pruner.family, []
    stream = family.embed(torch.zeros(1, *input_size, device=pruner.device))
    for block in pruner.blocks:
        stream = block.enter(stream)
        _, tokens, width = stream.shape
        blocks.append(BlockShape(tokens, width, ffn_output(block.mlp).in_features))
    return Layout(
        tuple(blocks),
        size_bytes=len(serialised(pruner.dense)),
        live_tokens=pruner.live_tokens,
        prefix_tokens=family.prefix_tokens,
        patch_size=family.patch_size,
        image_size=input_size[-1] if input_size[-1] == input_size[-2] else None,
    )
