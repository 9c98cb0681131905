"""Repair after narrowing: least squares for each layer that lost inputs, and new BatchNorm statistics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.pruning.ridge import Ridge
from vitprune.pruning.width.layers import BATCH_NORMS, as_rows, marked, watching
from vitprune.pruning.width.narrow import Side

STRENGTHS = (0.001, 0.01, 0.1, 1.0)
# More rows than this for each unknown add time and no accuracy.
ROWS_PER_INPUT, LEAST_ROWS = 16, 4_096
IMAGES_AT_ONCE = 16


@torch.no_grad()
def refit(
    narrow: nn.Module, dense: nn.Module, kept: Mapping[tuple[str, Side], Tensor], images: Tensor
) -> None:
    """One pass over all the images, in which each layer is mended just before it runs.

    So each fit reads the narrow model's own activations, and corrects the drift before it too.
    """
    layers = {
        name: each for name, each in marked(narrow).items() if (name, "in") in kept and _is_fittable(each)
    }
    norms = {name: each for name, each in marked(narrow, BATCH_NORMS).items() if each.track_running_stats}
    parts, places = layers | norms, {}
    goals: dict[str, Tensor] = {}

    def record(name: str, inputs: Tensor, output: Tensor) -> None:
        if name in goals:
            return
        if name in norms:
            goal = _moments(inputs)
        else:
            rows = as_rows(layers[name], output)
            places[name] = _some_places(layers[name], rows)
            goal = rows[:, places[name]]
        goals[name] = goal[..., kept[name, "out"]] if (name, "out") in kept else goal

    def mend(name: str, inputs: Tensor) -> None:
        if (goal := goals.pop(name, None)) is None:
            return
        if name in norms:
            _match_moments(norms[name], _moments(inputs), goal)
        elif len(inputs) == len(goal):
            _fit(layers[name], inputs, goal, places[name])

    with watching({name: dense.get_submodule(name) for name in parts}, after=record):
        dense(images)
    with watching(parts, before=mend):
        narrow(images)


def _is_fittable(layer: Any) -> bool:
    if isinstance(layer, nn.Linear):
        return True
    # A subclass may pad or scale its weights in a way of its own.
    return type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _some_places(layer: Any, rows: Tensor) -> Tensor:
    wanted = max(ROWS_PER_INPUT * layer.weight[0].numel(), LEAST_ROWS) // len(rows)
    others = torch.randperm(rows.shape[1] - 1, generator=torch.Generator().manual_seed(0))[:wanted] + 1
    # The first place is a ViT's class token.
    return functional.pad(others, (1, 0))


def _fit(layer: Any, inputs: Tensor, goal: Tensor, places: Tensor) -> None:
    """What is fitted is a correction, so that scarce data leaves a layer near its trained weights."""
    ridge = Ridge(STRENGTHS, intercept=layer.bias is not None)
    for part, wanted in zip(inputs.split(IMAGES_AT_ONCE), goal.split(IMAGES_AT_ONCE), strict=True):
        if isinstance(layer, nn.Linear):
            rows = as_rows(layer, part)[:, places]
        else:
            rows = functional.unfold(part, layer.kernel_size, layer.dilation, layer.padding, layer.stride)[
                ..., places
            ].mT
        # A few of a ViT's tokens are tens of times longer than the rest, and would rule the fit.
        lengths = wanted.norm(dim=2, keepdim=True)
        units = lengths.clamp(min=float(lengths.median()) + 1e-12)
        ridge.add(rows, wanted - functional.linear(rows, layer.weight.flatten(1), layer.bias), units)
    weight, bias = ridge.solve()
    layer.weight += weight.reshape(layer.weight.shape)
    if layer.bias is not None:
        layer.bias += bias


def _moments(inputs: Tensor) -> Tensor:
    return torch.stack(torch.var_mean(inputs, dim=[0, *range(2, inputs.ndim)], correction=0))


def _match_moments(norm: Any, own: Tensor, dense: Tensor) -> None:
    """Its output gets the dense model's mean and variance, even if that was trained on other images."""
    ratio = (own[0] + norm.eps) / (dense[0] + norm.eps)
    norm.running_mean.copy_(own[1] - (dense[1] - norm.running_mean) * ratio.sqrt())
    norm.running_var.copy_(((norm.running_var + norm.eps) * ratio - norm.eps).clamp(min=0))
