"""From a joint plan to a smaller float model, repaired in closed form."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.core.plan import Importance, Plan
from vitprune.core.progress import Progress
from vitprune.outputs.journal import Journal, Tensors
from vitprune.pruning.cut import StandIn, Surgeon
from vitprune.pruning.families import adapt
from vitprune.pruning.fuse import linear_from
from vitprune.pruning.repair import dense_trace, fit_stand_ins, repair
from vitprune.pruning.width.decore import train_agents
from vitprune.pruning.width.groups import Group, find_groups
from vitprune.pruning.width.layers import Call, as_logits, mark, trace_calls
from vitprune.pruning.width.narrow import Cut, kept_channels, narrowed
from vitprune.pruning.width.refit import refit
from vitprune.pruning.width.sensitivity import Sensitivity, l1_norms, measure_sensitivity
from vitprune.stages.joint.effort import JointEffort
from vitprune.stages.joint.load import JointWorkload

GRADIENT_BATCHES = 8
DECORE_STEPS, DECORE_BATCH = 60, 16


class Cutter:
    """Width goes first, on the stock model. A ViT then loses its sites and tokens as in ViTPrune-v0."""

    def __init__(
        self, workload: JointWorkload, effort: JointEffort, seed: int, progress: Progress, journal: Journal
    ) -> None:
        self._workload, self._effort, self._seed = workload, effort, seed
        self._dense, self._progress, self._journal = workload.dense, progress, journal
        self._scores: dict[Importance, list[Tensor]] = {}
        self.is_vit = workload.is_vit

    @cached_property
    def groups(self) -> list[Group]:
        groups = find_groups(self._dense, self._workload.batch(2), list(self.calls(Plan())))
        return groups if self.is_vit else [replace(each, block=None) for each in groups]

    @cached_property
    def sensitivity(self) -> Sensitivity:
        inputs = self._workload.batch(self._effort.quick_selection_inputs)
        return measure_sensitivity(self._dense, inputs.chunk(GRADIENT_BATCHES), self._seed)

    def calls(self, setting: Plan) -> dict[str, Call]:
        return trace_calls(self._cut_depth(self._dense, setting), self._workload.batch(1, setting))

    def scores(self, importance: Importance) -> list[Tensor]:
        """For each group's units. The greatest stay."""

        def measure() -> Tensors:
            if importance == "activation":
                found = list(map(self.sensitivity.of_units, self.groups))
            else:
                found = (
                    self._decore()
                    if importance == "decore"
                    else [l1_norms(self._dense, g) for g in self.groups]
                )
            return {group.name: each for group, each in zip(self.groups, found, strict=True)}

        if importance not in self._scores:
            by_name = self._journal.once(f"importance {importance}", measure)
            self._scores[importance] = [by_name[group.name] for group in self.groups]
        return self._scores[importance]

    def check(self, plan: Plan) -> None:
        if not self.is_vit and replace(plan, widths=None, precisions=None) != Plan():
            raise InputError(
                "Only a plain ViT can lose sites or tokens here. Give widths and precisions alone."
            )
        self._cut_depth(self._dense, plan)
        groups = {group.name: group for group in self.groups} if plan.widths else {}
        for name, width in (plan.widths or {}).items():
            if name not in groups:
                raise InputError(f"The layer {name} sets no width. These do: {', '.join(groups) or 'none'}.")
            if width > (group := groups[name]).outputs or width % group.width(1):
                raise InputError(
                    f"The layer {name} can keep multiples of {group.width(1)} up to {group.outputs}, "
                    f"not {width}."
                )

    def cuts(self, plan: Plan) -> list[Cut]:
        if not (plan.widths and plan.importance):
            return []
        return [
            (group.members, scores.topk(plan.widths[group.name] // group.width(1)).indices)
            for group, scores in zip(self.groups, self.scores(plan.importance), strict=True)
            if group.name in plan.widths
        ]

    @torch.no_grad()
    def build(self, plan: Plan, inputs: int, quick: bool = True) -> nn.Module:
        """Repaired on so many inputs; on none, it serves only to be timed."""
        cuts = self.cuts(plan)
        narrow = narrowed(self._dense, cuts)
        if inputs and cuts:
            refit(narrow, self._dense, kept_channels(cuts), self._workload.batch(inputs))
        model = self._cut_depth(narrow, plan)
        if inputs and (plan.attention or plan.gelu or plan.image_size):
            traces = [
                self._trace(plan, inputs, each)
                for each in dict.fromkeys((Plan(), Plan(image_size=plan.image_size)))
            ]
            start = self._surgeon.first_change(plan)
            repair(model, narrow, traces[0], start, traces[1] if plan.image_size else None, quick)
        return model

    def _cut_depth(self, narrow: nn.Module, plan: Plan) -> nn.Module:
        if not self.is_vit:
            return narrow
        surgeon = self._surgeon if narrow is self._dense else Surgeon(narrow, drop_dead_tokens=True)
        stand_ins = surgeon.blank_stand_ins()
        if plan.attention or plan.gelu:
            stream = slice(None) if narrow is self._dense else self._stream_channels(plan)
            stand_ins = [_sliced(*pair, stream) for pair in zip(self._stand_ins, surgeon.blocks, strict=True)]
        return surgeon.view(replace(plan, widths=None, precisions=None), stand_ins)

    @cached_property
    def _surgeon(self) -> Surgeon:
        return Surgeon(self._dense, drop_dead_tokens=True)

    @cached_property
    def _stand_ins(self) -> list[StandIn]:
        tokens = adapt(self._dense).embed(self._workload.batch(self._effort.repair_inputs))
        return fit_stand_ins(self._surgeon, tokens, self._progress)

    def _stream_channels(self, plan: Plan) -> Tensor | slice:
        name = (
            next((group.name for group in self.groups if group.kind == "embedding"), "")
            if plan.widths
            else ""
        )
        return kept_channels(self.cuts(plan)).get((name, "out"), slice(None))

    def _trace(self, plan: Plan, inputs: int, setting: Plan) -> Iterator[Tensor]:
        """The dense model's residual stream, in the channels that the plan keeps."""
        stem, stream = self._surgeon.family.stem(setting.image_size), self._stream_channels(plan)
        tokens = adapt(stem).embed(self._workload.batch(inputs, setting))
        return (each[..., stream] for each in dense_trace(self._surgeon, tokens))

    def _decore(self) -> list[Tensor]:
        inputs = self._workload.batch(max(self._effort.repair_inputs, DECORE_BATCH))
        with torch.no_grad():
            parts = inputs.split(DECORE_BATCH)
            batches = [(part, as_logits(self._dense(part)).argmax(dim=1).cpu()) for part in parts]
        steps = list(islice(cycle(batches), DECORE_STEPS))
        return train_agents(self._dense, self.groups, steps, self._seed, self._progress)


def _sliced(stand_in: StandIn, block: Any, stream: Tensor | slice) -> StandIn:
    """A fused FFN goes by the name of its first layer."""
    assert stand_in.linear_ffn is not None
    linear = linear_from(
        stand_in.linear_ffn.weight[stream][:, stream].clone(), stand_in.linear_ffn.bias[stream].clone()
    )
    mark(linear, block.mlp.fc1.dense_name)
    return StandIn(stand_in.attention_offset[stream].clone(), linear)
