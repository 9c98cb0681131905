"""The selection of the channels that a plan keeps."""

from collections.abc import Callable
from functools import cached_property
from itertools import cycle, islice

import torch
from torch import Tensor

from vitprune.core.errors import InputError
from vitprune.core.plan import Importance, Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.pruning.families.widths import find_sites
from vitprune.pruning.layers import marked, trace_calls
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.width.channels import Kept, kept_channels
from vitprune.pruning.width.decore import train_agents
from vitprune.pruning.width.elimination import eliminate, measure_hessians, sole_reader
from vitprune.pruning.width.groups import Group, find_groups
from vitprune.pruning.width.sensitivity import Sensitivity, l1_norms, measure_sensitivity

GRADIENT_BATCHES = 8
DECORE_STEPS, DECORE_BATCH = 60, 16

Scores = dict[str, Tensor]


class ChannelSelector:
    """The dense model's groups, and the importance of their units on the images that `read` gives.

    `once` computes a named result, or recalls it from an earlier start of the run. Gram matrices need
    more images than means do, and get those of `read_more`.
    """

    def __init__(
        self,
        pruner: Pruner,
        read: Callable[[], Tensor],
        seed: int = 0,
        progress: Progress = SILENT,
        once: Callable[[str, Callable[[], Scores]], Scores] = lambda _, compute: compute(),
        read_more: Callable[[], Tensor] | None = None,
    ) -> None:
        self._read_more = read_more or read
        self._pruner, self._read, self._seed, self._progress, self._once = pruner, read, seed, progress, once
        self._scores: dict[Importance, Scores] = {}

    @cached_property
    def groups(self) -> dict[str, Group]:
        pruner, example = self._pruner, self._read()[:2]
        layers = list(trace_calls(pruner.view(Plan()), example))
        sites = find_sites(pruner.blocks, layers, bool(pruner.live_tokens))
        return {group.name: group for group in find_groups(pruner.dense, example, layers, sites)}

    @cached_property
    def sensitivity(self) -> Sensitivity:
        batches = self._read().chunk(GRADIENT_BATCHES)
        return measure_sensitivity(self._pruner.dense, batches, self._seed, self._pruner.task)

    def scores(self, importance: Importance) -> Scores:
        """The importance of each group's units, by the group's name. The greatest stay."""
        if importance not in self._scores:
            self._scores[importance] = self._once(
                f"importance {importance}", lambda: self._measure(importance)
            )
        return self._scores[importance]

    def unit_errors(self, importance: Importance, group: Group) -> Tensor:
        """The estimated squared error that each unit adds when it goes, the most important first."""
        scores, order = self.scores(importance)[group.name].sort(descending=True)
        if importance == "obs":
            return -scores.diff(append=scores.new_zeros(1))
        return self.sensitivity.of_units(group)[order]

    def kept(self, plan: Plan) -> Kept:
        """The plan's channel masks. A width that the model cannot have is an error."""
        if not (plan.widths and plan.importance):
            return {}
        units = {name: self._units(name, width) for name, width in plan.widths.items()}
        scores = self.scores(plan.importance)
        return kept_channels(
            (self.groups[name].members, scores[name].topk(units[name]).indices) for name in units
        )

    def _units(self, name: str, width: int) -> int:
        if name not in self.groups:
            raise InputError(f"The layer {name} sets no width. These do: {', '.join(self.groups) or 'none'}.")
        step, most = self.groups[name].width(1), self.groups[name].outputs
        if width > most or width % step:
            raise InputError(f"The layer {name} can keep multiples of {step} up to {most}, not {width}.")
        return width // step

    def _eliminate(self) -> Scores:
        """Cumulative errors. A group without a `sole_reader` goes in the order of its activations' errors."""
        dense, scores, readers = self._pruner.dense, {}, {}
        for group in self.groups.values():
            if reader := sole_reader(dense, group):
                readers[reader.name] = group.name, reader.unit_of
            errors, order = self.sensitivity.of_units(group).sort()
            scores[group.name] = errors.cumsum(dim=0)[order.argsort()]
        batches = self._read_more().split(len(self._read().chunk(GRADIENT_BATCHES)[0]))
        with self._progress.task("Ranking channels", len(readers)) as advance:
            for layer, hessian in measure_hessians(dense, readers, batches, self._seed, self._pruner.task):
                name, unit_of = readers[layer]
                scores[name] = eliminate(marked(dense)[layer].weight, hessian, unit_of)
                advance(1)
        return scores

    def _measure(self, importance: Importance) -> Scores:
        dense, groups = self._pruner.dense, list(self.groups.values())
        if importance == "activation":
            return {group.name: self.sensitivity.of_units(group) for group in groups}
        if importance == "obs":
            return self._eliminate()
        if importance == "l1":
            return {group.name: l1_norms(dense, group) for group in groups}
        with torch.no_grad():
            batches = [
                (each, self._pruner.task.canonical(dense(each)).argmax(dim=1).cpu())
                for each in self._read().split(DECORE_BATCH)
            ]
        steps = list(islice(cycle(batches), DECORE_STEPS))
        return dict(
            zip(self.groups, train_agents(dense, groups, steps, self._seed, self._progress), strict=True)
        )
