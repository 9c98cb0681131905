"""Compress: cut a plan, repair it and finetune it, with the dense model as the teacher throughout."""

import time
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor, nn

from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Recovery
from vitprune.outputs.journal import Journal, Tensors
from vitprune.pruning.cut import StandIn
from vitprune.pruning.distil import NO_SHELF, Distilled, DistilOptions, Lessons, Shelf
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import ffn_output
from vitprune.pruning.head import fit_head
from vitprune.pruning.score import Reference, Score
from vitprune.stages.effort import Effort
from vitprune.stages.load import Workload
from vitprune.stages.sanity import is_near_chance
from vitprune.stages.workshop import Workshop

LABELS_TRAIN_ALL = (
    "Finetuning trains every block on the labels, while the dense model had only its head fitted. "
    "The points lost include what that gains."
)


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
        self.workshop = Workshop(workload, effort, progress)
        self._unrepaired: dict[Plan, Score] = {}
        if workload.needs_head:
            progress.note(
                f"The model has no head for these {len(workload.card.labels)} classes, so one is fitted."
            )
            fit_head(self._surgeon.dense, *self._features)
            self.workshop.share_heads(self._surgeon.family.heads)
        self.selection = Reference(
            *self.workshop.on_selection(self._surgeon.dense, None, "Scoring the dense model")
        )
        self.dense_score = self.selection.score(self.selection.dense_logits)
        if workload.needs_head and is_near_chance(self.dense_score.accuracy, len(workload.card.labels)):
            progress.note(
                f"With its new head the dense model scores only {self.dense_score.accuracy:.1f}%, which is "
                "near chance. Check the labels, --mean and --std before trusting this run."
            )

    @cached_property
    def stand_ins(self) -> list[StandIn]:
        return self.workshop.stand_ins()

    @cached_property
    def lessons(self) -> Lessons:
        features, labels = self._features
        # Labels that leave out some of the head's classes would teach the model never to pick those.
        covers_head = set(labels.tolist()) == set(range(len(self._workload.card.labels)))
        if covers_head and self._workload.needs_head:
            self._progress.note(LABELS_TRAIN_ALL)
        dense, device = self._surgeon.dense, self._surgeon.device
        heads, logits = self._surgeon.family.heads, None
        if len(heads) == 1:
            logits = heads[0](features.to(device)).cpu()
        elif heads:
            # Two heads read two tokens, which the pooled features no longer tell apart.
            logits = self.workshop.on_lessons(dense, False, "Reading the dense logits")[0]
        return Lessons(self.workshop.lesson_images(), features, logits, labels if covers_head else None)

    def score(self, model: nn.Module, image_size: int | None = None) -> Score:
        return self.selection.score(self.workshop.on_selection(model, image_size)[0])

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
        taught = None
        if options.recipe == "quick":
            taught = self.lessons.features, self.lessons.logits, self.lessons.labels
        return self.workshop.train(model, image_size, taught, self.selection, before, options, shelf=shelf)

    def _refit(self, model: nn.Module, plan: Plan) -> Tensors:
        """Repairs in place, and returns the layers that a repair may change."""
        self.workshop.repair(model, plan)
        family = adapt(model)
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

    @cached_property
    def _features(self) -> tuple[Tensor, Tensor]:
        def read() -> Tensors:
            features, labels = self.workshop.on_lessons(
                self._surgeon.family.features, self._effort.bfloat16, "Reading the dense features"
            )
            return {"features": features, "labels": labels}

        found = self._journal.once("features", read)
        return found["features"], found["labels"]
