"""Repair after channel pruning: least squares for layers that lost inputs, and new BatchNorm statistics."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.pruning.layers import BATCH_NORMS, as_rows, hooked, marked
from vitprune.pruning.repair.ridge import Ridge
from vitprune.pruning.width.channels import Kept

STRENGTHS = (0.001, 0.01, 0.1, 1.0)
# More rows than this for each unknown add time and no accuracy.
ROWS_PER_INPUT, MIN_ROWS = 16, 4_096
IMAGES_AT_ONCE = 16


@torch.no_grad()
def repair_channels(pruned: nn.Module, dense: nn.Module, kept: Kept, images: Tensor) -> None:
    """Refits each layer just before it runs, in one pass, so that it also corrects the drift before it."""
    layers = {
        name: each for name, each in marked(pruned).items() if (name, "in") in kept and _is_fittable(each)
    }
    norms = {name: each for name, each in marked(pruned, BATCH_NORMS).items() if each.track_running_stats}
    parts, positions = layers | norms, {}
    targets: dict[str, Tensor] = {}

    def record(name: str, inputs: Tensor, output: Tensor) -> None:
        if name in targets:
            return
        if name in norms:
            target = _moments(inputs)
        else:
            rows = as_rows(layers[name], output)
            positions[name] = _some_positions(layers[name], rows)
            target = rows[:, positions[name]]
        targets[name] = target[..., kept[name, "out"]] if (name, "out") in kept else target

    def correct(name: str, inputs: Tensor) -> None:
        if (target := targets.pop(name, None)) is None:
            return
        if name in norms:
            _match_moments(norms[name], _moments(inputs), target)
        elif len(inputs) == len(target):
            _fit(layers[name], inputs, target, positions[name])

    with hooked({name: dense.get_submodule(name) for name in parts}, after=record):
        dense(images)
    with hooked(parts, before=correct):
        pruned(images)


def _is_fittable(layer: Any) -> bool:
    if isinstance(layer, nn.Linear):
        return True
    # A subclass may pad or scale its weights in a way of its own.
    return type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _some_positions(layer: Any, rows: Tensor) -> Tensor:
    wanted = max(ROWS_PER_INPUT * layer.weight[0].numel(), MIN_ROWS) // len(rows)
    others = torch.randperm(rows.shape[1] - 1, generator=torch.Generator().manual_seed(0))[:wanted] + 1
    # The first position is a ViT's class token.
    return functional.pad(others, (1, 0))


def _fit(layer: Any, inputs: Tensor, target: Tensor, positions: Tensor) -> None:
    """Fits a correction, so that scarce data leaves a layer near its trained weights."""
    ridge = Ridge(STRENGTHS, intercept=layer.bias is not None)
    for part, wanted in zip(inputs.split(IMAGES_AT_ONCE), target.split(IMAGES_AT_ONCE), strict=True):
        if isinstance(layer, nn.Linear):
            rows = as_rows(layer, part)[:, positions]
        else:
            patches = functional.unfold(part, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
            rows = patches[..., positions].mT
        # A few of a ViT's tokens are tens of times longer than the rest, and would dominate the fit.
        lengths = wanted.norm(dim=2, keepdim=True)
        units = lengths.clamp(min=float(lengths.median()) + 1e-12)
        ridge.add(rows, wanted - functional.linear(rows, layer.weight.flatten(1), layer.bias), units)
    weight, bias = ridge.solve()
    layer.weight += weight.reshape(layer.weight.shape)
    if layer.bias is not None:
        layer.bias += bias


def _moments(inputs: Tensor) -> Tensor:
    return torch.stack(torch.var_mean(inputs.float(), dim=[0, *range(2, inputs.ndim)], correction=0))


def _match_moments(norm: Any, own: Tensor, dense: Tensor) -> None:
    """Its output gets the dense model's mean and variance, even if that was trained on other images."""
    ratio = (own[0] + norm.eps) / (dense[0] + norm.eps)
    norm.running_mean.copy_(own[1] - (dense[1] - norm.running_mean) * ratio.sqrt())
    norm.running_var.copy_(((norm.running_var + norm.eps) * ratio - norm.eps).clamp(min=0))
