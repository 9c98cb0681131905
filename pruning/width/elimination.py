"""Backward elimination of a linear layer's inputs, after Optimal Brain Surgeon by Hassibi and Stork.

A unit costs only what the remaining ones cannot make up for. The Hessian of the logits' squared error is
taken as a Kronecker product, as in K-FAC: the Gram matrix of the inputs, and that of the output gradients.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.pruning.layers import marked
from vitprune.pruning.tasks import Task
from vitprune.pruning.width.channels import Member
from vitprune.pruning.width.groups import Group
from vitprune.pruning.width.sensitivity import layer_gradients

# A share of the mean variance, without which few images would let any unit stand in for any other.
DAMPING = 0.02
ROUNDS = 16


class Hessian(NamedTuple):
    """Its two factors. `inputs` is centred, since the bias takes over a removed unit's mean."""

    inputs: Tensor
    outputs: Tensor


def sole_reader(model: nn.Module, group: Group) -> Member | None:
    """The linear layer that reads the group and nothing else, if no other layer reads it."""
    layers = marked(model)
    readers = [each for each in group.members if each.side == "in" and each.name in layers]
    if len(readers) != 1 or not isinstance(layers[readers[0].name], nn.Linear):
        return None
    unit_of = readers[0].unit_of
    is_even = unit_of.min() >= 0 and len(unit_of.bincount(minlength=group.units).unique()) == 1
    return readers[0] if is_even else None


def measure_hessians(
    model: nn.Module, names: Collection[str], batches: Sequence[Tensor], seed: int, task: Task
) -> Iterator[tuple[str, Hessian]]:
    """Each token counts by its gradient's squared length, so one that no logit depends on not at all."""
    layers, generator = marked(model), torch.Generator().manual_seed(seed)
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    for batch in batches if names else ():
        traced = layer_gradients(model, {name: layers[name] for name in names}, task, batch, generator)
        for name, (rows, _, _, gradients) in traced.items():
            gradients = gradients.flatten(0, -2)
            rows = functional.pad(rows.flatten(0, -2), (0, 1), value=1.0) * gradients.norm(dim=1)[:, None]
            inputs[name] = inputs.get(name, 0) + rows.T @ rows
            outputs[name] = outputs.get(name, 0) + gradients.T @ gradients
    for name in list(inputs):
        gram, weights = inputs.pop(name).cpu().double(), outputs.pop(name).cpu().double()
        centred = gram[:-1, :-1] - gram[:-1, -1:] * gram[-1:, :-1] / gram[-1, -1].clamp(min=1e-30)
        yield name, Hessian(centred / sum(map(len, batches)), weights / weights.trace().clamp(min=1e-30))


def eliminate(weight: Tensor, hessian: Hessian, unit_of: Tensor) -> Tensor:
    """For each unit, the squared error once it and all that are eliminated before it have gone."""
    columns, units = unit_of.argsort(stable=True), torch.arange(int(unit_of.max()) + 1)
    size, per_round = len(columns) // len(units), max(len(units) // ROUNDS, 1)
    weight, gram = weight.detach().cpu().double()[:, columns], hessian.inputs[columns][:, columns]
    gram.diagonal().add_(DAMPING * gram.diagonal().mean().abs() + 1e-30)
    inverse = torch.linalg.inv(gram)
    totals, total = torch.zeros(len(units), dtype=torch.float64), 0.0
    while len(units):
        weighted, shape = hessian.outputs @ weight, (len(units), size)
        blocks = inverse.view(*shape, *shape).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        products = torch.einsum("oui,ouj->uij", weight.unflatten(1, shape), weighted.unflatten(1, shape))
        costs = torch.linalg.solve(blocks, products).diagonal(dim1=1, dim2=2).sum(dim=1).clamp(min=1e-30)
        cheapest = costs.argsort()[:per_round]
        stays = torch.ones(len(units), dtype=torch.bool).index_fill(0, cheapest, False)
        kept = stays.repeat_interleave(size)
        gone = inverse[~kept]
        together = torch.linalg.solve(gone[:, ~kept], weight[:, ~kept].T @ weighted[:, ~kept]).trace()
        shares = costs[cheapest].cumsum(dim=0) / costs[cheapest].sum()
        totals[units[cheapest]] = total + together.clamp(min=0) * shares
        total += max(float(together), 0)
        regression = torch.linalg.solve(gone[:, ~kept], gone[:, kept])
        weight = weight[:, kept] - weight[:, ~kept] @ regression
        inverse, units = inverse[kept][:, kept] - gone[:, kept].T @ regression, units[stays]
    return totals
