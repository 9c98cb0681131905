"""Compress: cut a plan, repair it and finetune it, with the dense model as the teacher throughout."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor, nn

from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Recovery
from vitprune.outputs.journal import Journal, Tensors
from vitprune.pruning.cut import StandIn
from vitprune.pruning.distil import NO_SHELF, Distilled, DistilOptions, Lessons, Shelf, distil
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import ffn_output
from vitprune.pruning.head import fit_head
from vitprune.pruning.precision import rounding
from vitprune.pruning.repair import fit_stand_ins, repair_plan
from vitprune.pruning.score import Images, Reference, Score, first, run_over
from vitprune.stages.effort import Effort
from vitprune.stages.load import Workload
from vitprune.stages.sanity import is_near_chance


@dataclass(frozen=True)
class Candidate:
    """A pruned model, with its score on the selection split."""

    plan: Plan
    model: nn.Module
    score: Score
    repair_seconds: float
    recovery: Recovery | None = None


class Teacher:
    """The dense model's outputs, computed once, and the recovery that they make possible.

    Making one fits the dense model's head, if the workload needs that.
    """

    def __init__(self, workload: Workload, effort: Effort, progress: Progress, journal: Journal) -> None:
        self._workload, self._effort, self._progress = workload, effort, progress
        self._surgeon, self._journal = workload.surgeon, journal
        self._rounding = partial(rounding, workload.surgeon.device, effort.bfloat16)
        self._lesson_images = first(workload.calibration, effort.lesson_images)
        self._selection_images = self._selection_at(None)
        self._unrepaired: dict[Plan, Score] = {}
        if workload.needs_head:
            progress.note(
                f"The model has no head for these {len(workload.card.labels)} classes, so one is fitted."
            )
            fit_head(self._surgeon.dense, *self._features)
        self.selection = Reference(
            *self._run(self._surgeon.dense, self._selection_images, "Scoring the dense model")
        )
        self.dense_score = self.selection.score(self.selection.dense_logits)
        if workload.needs_head and is_near_chance(self.dense_score.accuracy, len(workload.card.labels)):
            progress.note(
                f"With its new head the dense model scores only {self.dense_score.accuracy:.1f}%, which is "
                "near chance. Check the labels, --mean and --std before trusting this run."
            )

    @cached_property
    def stand_ins(self) -> list[StandIn]:
        with self._rounding():
            return fit_stand_ins(self._surgeon, self._embedded(self._effort.stand_in_images), self._progress)

    @cached_property
    def lessons(self) -> Lessons:
        features, labels = self._features
        # Labels that leave out some of the head's classes would teach the model never to pick those.
        covers_head = set(labels.tolist()) == set(range(len(self._workload.card.labels)))
        if covers_head and self._workload.needs_head:
            self._progress.note(
                "Finetuning trains every block on the labels, while the dense model had only its head "
                "fitted. The points lost include what that gains."
            )
        dense, device = self._surgeon.dense, self._surgeon.device
        heads, logits = self._surgeon.family.heads, None
        if len(heads) == 1:
            logits = heads[0](features.to(device)).cpu()
        elif heads:
            # Two heads read two tokens, which the pooled features no longer tell apart.
            logits = self._run(dense, self._lesson_images, "Reading the dense logits")[0]
        return Lessons(self._lesson_images, features, logits, labels if covers_head else None)

    def score(self, model: nn.Module, image_size: int | None = None) -> Score:
        return self.selection.score(run_over(model, self._selection_at(image_size), self._surgeon.device)[0])

    def repair(self, plan: Plan) -> Candidate:
        """Where no layer is removed, the trained weights may be better than any that few images give."""
        surgeon = self._surgeon
        model, started = surgeon.cut(plan, self.stand_ins), time.monotonic()
        if plan != Plan():
            model.load_state_dict(
                self._journal.once(f"repair {plan}", partial(self._refit, model, plan)), strict=False
            )
        seconds = time.monotonic() - started
        score = self.score(model, plan.image_size)
        unrepaired = self._unrepaired_score(plan) if plan == plan.setting else None
        if unrepaired and unrepaired.rank > score.rank:
            return Candidate(plan, surgeon.blank(plan), unrepaired, seconds)
        return Candidate(plan, model, score, seconds)

    def finetune(self, repaired: Candidate, options: DistilOptions) -> Candidate:
        """Trains the candidate's model in place."""
        unrepaired = self._unrepaired_score(repaired.plan)
        cut = None if unrepaired is None else unrepaired.accuracy
        key, journal = f"finetuning {repaired.plan}", self._journal
        shelf = Shelf(partial(journal.recall, key), partial(journal.keep, key))
        score, epochs = self.train(repaired.model, repaired.plan.image_size, repaired.score, options, shelf)
        recovery = Recovery(self.dense_score.accuracy, cut, repaired.score.accuracy, score.accuracy, epochs)
        return replace(repaired, score=score, recovery=recovery)

    def train(
        self,
        model: nn.Module,
        image_size: int | None,
        before: Score,
        options: DistilOptions,
        shelf: Shelf = NO_SHELF,
    ) -> Distilled:
        if not options.epochs:
            return Distilled(before, 0.0)
        images = first(self._workload.calibration.at(image_size), self._effort.lesson_images)
        lessons, judge = replace(self.lessons, images=images), partial(self.score, image_size=image_size)
        # The last look at the selection images comes after the training.
        deadline = options.deadline.less(self._effort.selection_seconds)
        options = replace(options, deadline=deadline, bfloat16=self._effort.bfloat16)
        return distil(model, lessons, judge, before, options, self._progress, shelf)

    def _refit(self, model: nn.Module, plan: Plan) -> Tensors:
        """Repairs in place, and returns the layers that a repair may change."""
        count, family = self._effort.repair_images, adapt(model)
        resized = self._embedded(count, plan.image_size) if plan.image_size else None
        with self._rounding():
            repair_plan(model, self._surgeon, plan, self._embedded(count), resized, self._progress)
        layers = (*(ffn_output(block.mlp) for block in family.blocks), *family.heads)
        refitted = {parameter for layer in layers for parameter in layer.parameters()}
        return {name: each.detach() for name, each in model.named_parameters() if each in refitted}

    def _unrepaired_score(self, plan: Plan) -> Score | None:
        """None where a gated FFN has no form without a repair."""
        if plan not in self._unrepaired:
            stand_ins = self._surgeon.identity_stand_ins()
            if any(stand_ins[block].linear_ffn is None for block in plan.gelu):
                return None
            self._unrepaired[plan] = self.score(self._surgeon.view(plan, stand_ins), plan.image_size)
        return self._unrepaired[plan]

    def _selection_at(self, image_size: int | None) -> Images:
        return first(self._workload.selection.at(image_size), self._effort.selection_images)

    @cached_property
    def _features(self) -> tuple[Tensor, Tensor]:
        def read() -> Tensors:
            with self._rounding():
                features, labels = self._run(
                    self._surgeon.family.features, self._lesson_images, "Reading the dense features"
                )
            return {"features": features, "labels": labels}

        found = self._journal.once("features", read)
        return found["features"], found["labels"]

    def _embedded(self, count: int, image_size: int | None = None) -> Tensor:
        embed, device = adapt(self._surgeon.family.stem(image_size)).embed, self._surgeon.device
        return run_over(embed, first(self._workload.calibration.at(image_size), count), device)[0].to(device)

    def _run(self, function: Callable[[Tensor], Tensor], images: Images, title: str) -> tuple[Tensor, Tensor]:
        return run_over(function, images, self._surgeon.device, self._progress, title)
