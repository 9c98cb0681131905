"""The sensitivity to each channel and each low precision, from one forward and one backward pass.

A small change at a layer moves the logits by its product with their gradient there. The gradient is that
of a random direction among the logits, so the product's square estimates their squared error.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from vitprune.core.plan import INT4_BLOCK, Precision
from vitprune.pruning.layers import as_rows, hooked, marked
from vitprune.pruning.tasks import CLASSIFICATION, Task
from vitprune.pruning.width.groups import Group


@dataclass
class Sensitivity:
    """Estimated squared errors: of setting an input channel to its mean, and of quantizing a layer."""

    channels: dict[str, Tensor] = field(default_factory=dict)
    precisions: defaultdict[tuple[str, Precision], float] = field(default_factory=lambda: defaultdict(float))

    def of_units(self, group: Group) -> Tensor:
        """The error of each unit, summed over the layers that read the group."""
        readers = [each for each in group.members if each.side == "in" and each.name in self.channels]
        return _per_unit(group, ((each.unit_of, self.channels[each.name]) for each in readers))


def l1_norms(model: nn.Module, group: Group) -> Tensor:
    """The L1 norm of the filters that write each unit, after Li et al."""
    layers = marked(model)
    writers = [each for each in group.members if each.side == "out" and each.name in layers]
    return _per_unit(
        group, ((each.unit_of, layers[each.name].weight.abs().flatten(1).sum(1)) for each in writers)
    )


def measure_sensitivity(
    model: nn.Module, batches: Sequence[Tensor], seed: int, task: Task = CLASSIFICATION
) -> Sensitivity:
    found, layers, images = Sensitivity(), marked(model), sum(map(len, batches))
    generator = torch.Generator().manual_seed(seed)
    for batch in batches:
        traced = layer_gradients(model, layers, task, batch, generator)
        for name, (inputs, output, to_inputs, to_output) in traced.items():
            layer = layers[name]
            rows = as_rows(layer, inputs)
            errors = ((rows - rows.mean(dim=(0, 1))) * as_rows(layer, to_inputs)).square().sum(dim=(0, 1))
            found.channels[name] = found.channels.get(name, 0) + errors.cpu() / images
            for precision, change in _changes(layer, inputs, output).items():
                moved = as_rows(layer, change * to_output).sum(dim=2)
                found.precisions[name, precision] += float(moved.square().sum()) / images
    return found


def layer_gradients(
    model: nn.Module, layers: Mapping[str, nn.Module], task: Task, batch: Tensor, generator: torch.Generator
) -> dict[str, tuple[Tensor, ...]]:
    """Each layer's input and output, and the gradients at both."""
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def keep(name: str, inputs: Tensor, output: Tensor) -> Tensor:
        seen[name] = inputs, output
        # An activation function may work in place.
        return output.clone()

    # A tensor of its own, so that the gradient is that through this layer alone.
    with (
        torch.enable_grad(),
        hooked(layers, lambda _, inputs: inputs.clone().requires_grad_(), keep),
    ):
        logits = task.normalised(task.canonical(model(batch)))
        direction = torch.randn(logits.shape, generator=generator).to(logits)
        moved = (logits * direction).sum() / logits.shape[1] ** 0.5
        gradients = torch.autograd.grad(
            moved, [each for pair in seen.values() for each in pair], materialize_grads=True
        )
    pairs = zip(seen.items(), gradients[::2], gradients[1::2], strict=True)
    return {name: (inputs.detach(), output.detach(), *both) for (name, (inputs, output)), *both in pairs}


@torch.no_grad()
def _changes(layer: Any, inputs: Tensor, output: Tensor) -> dict[Precision, Tensor]:
    """The change in the layer's output under each precision, quantized as the kernels do."""

    def run(weight: Tensor, inputs: Tensor) -> Tensor:
        return functional_call(layer, {"weight": weight}, (inputs,))

    weight = layer.weight
    steps = weight.flatten(1).abs().amax(dim=1).clamp(min=1e-12).view(-1, *[1] * (weight.ndim - 1)) / 64
    int8 = run((weight / steps).round() * steps, _to_levels(inputs.flatten(), 255).view_as(inputs))
    changes: dict[Precision, Tensor] = {"float16": output.half().float().nan_to_num() - output}
    if not isinstance(layer, nn.Linear):
        return changes | {"int8": _to_levels(int8.flatten(), 255).view_as(int8) - output}
    blocks = functional.pad(weight, (0, -weight.shape[1] % INT4_BLOCK)).unflatten(1, (-1, INT4_BLOCK))
    int4 = run(_to_levels(blocks, 15).flatten(1)[:, : weight.shape[1]], inputs)
    return changes | {"int8": int8 - output, "int4": int4 - output}


def _to_levels(values: Tensor, steps: int) -> Tensor:
    """The values rounded to so many steps of their range along the last axis, with 0 among them."""
    least, most = values.aminmax(dim=-1, keepdim=True)
    step = (most.clamp(min=0) - least.clamp(max=0)).clamp(min=1e-12) / steps
    return (values / step).round() * step


def _per_unit(group: Group, parts: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    total = torch.zeros(group.units, dtype=torch.float64)
    for unit_of, amounts in parts:
        total.index_add_(0, unit_of[unit_of >= 0], amounts.detach().cpu().double()[unit_of >= 0])
    return total
