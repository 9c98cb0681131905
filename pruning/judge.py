"""Real evaluations in seconds: a plan is cut, repaired and scored on a few hundred images."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from vitprune.core.plan import Floats, Plan
from vitprune.pruning.blocks import MergingBlocks
from vitprune.pruning.cut import StandIn, Surgeon
from vitprune.pruning.families import adapt
from vitprune.pruning.repair import dense_trace, in_batches, repair
from vitprune.pruning.score import Images, Reference, Score, logit_errors, run_over
from vitprune.pruning.team import at_work

FIRST_LOOK_SHARE, FIRST_LOOK_LEAST = 0.25, 16
HOPELESS_STANDARD_ERRORS = 2.5


class Judge:
    """Keeps the dense model's activations, so that a plan costs only the blocks from its first cut on.

    `images_at` gives the calibration and the selection images at a size, where None is the dense model's.
    """

    def __init__(
        self,
        surgeon: Surgeon,
        stand_ins: Sequence[StandIn],
        images_at: Callable[[int | None], Sequence[Images]],
    ) -> None:
        self._surgeon, self._stand_ins, self._images_at = surgeon, stand_ins, images_at
        calibration, selection = images_at(None)
        self.calibration_trace, self.calibration = self._record(calibration)
        self._selection_trace, self._selection = self._record(selection)
        self._resized: dict[int, tuple[list[Tensor], Tensor]] = {}

    @torch.no_grad()
    def score(self, plan: Plan, rival: Score | None = None) -> Score | None:
        """None for a plan that is clearly less faithful than `rival` on the first images."""
        dense_logits = self._selection.dense_logits
        if plan == Plan():
            return self._selection.score(dense_logits)
        start = self._surgeon.first_change(plan)
        tokens = self._at_size(plan.image_size)[1] if plan.image_size else self._selection_trace[start]
        classify = partial(_classify_from, self.repaired(plan), start)
        processes = at_work().size
        own = math.ceil(max(int(FIRST_LOOK_SHARE * len(dense_logits)), FIRST_LOOK_LEAST) / processes)
        look = own * processes
        if rival is None or look + processes > len(dense_logits):
            return self._selection.score(classify(tokens))
        logits = classify(tokens[:own])
        if _clearly_above_zero(logit_errors(logits, dense_logits[:look]) - rival.logit_errors[:look]):
            return None
        return self._selection.score(torch.cat([logits, classify(tokens[own:])]))

    def repaired(self, plan: Plan) -> nn.Module:
        pruned, start = self._surgeon.cut(plan, self._stand_ins), self._surgeon.first_change(plan)
        resized = self._at_size(plan.image_size)[0] if plan.image_size else None
        repair(pruned, self._surgeon.dense, self.calibration_trace, start, resized, quick=True)
        return pruned

    @torch.no_grad()
    def score_unrepaired(self, plan: Plan, stand_ins: Sequence[StandIn]) -> Score:
        """For a plan at the dense image size."""
        pruned, start = self._surgeon.view(plan, stand_ins), self._surgeon.first_change(plan)
        return self._selection.score(_classify_from(pruned, start, self._selection_trace[start]))

    @torch.no_grad()
    def _record(self, images: Images) -> tuple[list[Tensor], Reference]:
        dense = self._surgeon.dense
        tokens, labels = self._embed(dense, images)
        trace = list(dense_trace(self._surgeon, tokens))
        logits = in_batches(adapt(dense).outputs, trace[-1]).cpu()
        return trace, Reference(at_work().gathered(logits), at_work().gathered(labels))

    def _at_size(self, image_size: int) -> tuple[list[Tensor], Tensor]:
        """The calibration trace and the selection tokens. Only the last size is kept, to bound memory."""
        if image_size not in self._resized:
            self._resized.clear()
            stem = self._surgeon.family.stem(image_size)
            calibration, selection = (self._embed(stem, images)[0] for images in self._images_at(image_size))
            self._resized[image_size] = list(dense_trace(self._surgeon, calibration)), selection
        return self._resized[image_size]

    def _embed(self, model: nn.Module, images: Images) -> tuple[Tensor, Tensor]:
        tokens, labels = run_over(adapt(model).embed, at_work().my_images(images), self._surgeon.device)
        return tokens.to(self._surgeon.device), labels


def _classify_from(model: nn.Module, start: int, tokens: Tensor) -> Tensor:
    family = adapt(model)
    rest = MergingBlocks(*family.blocks[start:])
    return at_work().gathered(in_batches(lambda batch: family.outputs(rest(batch)).cpu(), tokens))


def _clearly_above_zero(differences: Floats) -> bool:
    return bool(differences.mean() > HOPELESS_STANDARD_ERRORS * differences.std() / len(differences) ** 0.5)
