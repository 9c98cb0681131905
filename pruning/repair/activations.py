"""Cached activations of the dense model, with which a plan costs only the blocks from its first change on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from vitprune.core.plan import Plan
from vitprune.pruning.batches import Images, run_over
from vitprune.pruning.blocks import MergingBlocks
from vitprune.pruning.families import adapt
from vitprune.pruning.metrics import Metric, Reference, Score
from vitprune.pruning.process_group import current_group
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.repair.residual import dense_trace, in_batches, repair_stream
from vitprune.pruning.width.channels import Kept

SCREENED_SHARE, MIN_SCREENED = 0.25, 16


class ActivationCache:
    """The dense residual stream on a few hundred images, for the quick repair and its score.

    `images_at` gives the calibration and the selection images at a size, where None is the dense model's.
    """

    def __init__(
        self,
        pruner: Pruner,
        images_at: Callable[[int | None], Sequence[Images]],
        metric: Metric | None = None,
    ) -> None:
        self._pruner, self._images_at = pruner, images_at
        calibration, selection = images_at(None)
        self.calibration_trace, self.calibration = self._record(calibration)
        self.selection_trace, reference = self._record(selection)
        self.selection = replace(reference, metric=metric)
        self._resized: dict[int, tuple[list[Tensor], Tensor]] = {}

    def repair(self, model: nn.Module, plan: Plan, kept: Kept) -> None:
        resized = self._at_size(plan.image_size)[0] if plan.image_size else None
        repair_stream(model, self._pruner, plan, kept, self.calibration_trace, resized, quick=True)

    @torch.no_grad()
    def score(self, model: nn.Module, plan: Plan) -> Score:
        """Returns the score of a plan without widths."""
        if plan == Plan():
            return self.selection.score(self.selection.dense_logits)
        tokens, start = self._selection_tokens(plan)
        return self.selection.score(self._outputs_from(model, start, tokens))

    @torch.no_grad()
    def screen(self, model: nn.Module, plan: Plan) -> float:
        """The logit error on the first few selection images."""
        tokens, start = self._selection_tokens(plan)
        own = math.ceil(screened_images(len(self.selection.labels)) / current_group().size)
        logits = self._outputs_from(model, start, tokens[:own])
        return self.selection.first(len(logits)).score(logits).logit_error

    def _selection_tokens(self, plan: Plan) -> tuple[Tensor, int]:
        """The tokens that enter the plan's first changed block, and that block's index."""
        start = self._pruner.first_change(plan)
        return self._at_size(plan.image_size)[1] if plan.image_size else self.selection_trace[start], start

    @torch.no_grad()
    def _record(self, images: Images) -> tuple[list[Tensor], Reference]:
        tokens, labels = embed(self._pruner, images)
        trace = list(dense_trace(self._pruner, tokens))
        logits = self._outputs_from(self._pruner.dense, len(self._pruner.blocks), trace[-1])
        return trace, Reference(logits, current_group().all_gather(labels), task=self._pruner.task)

    def _outputs_from(self, model: nn.Module, start: int, tokens: Tensor) -> Tensor:
        """All processes' outputs, given this one's tokens that enter the block `start`."""
        family = adapt(model)
        rest = MergingBlocks(*family.blocks[start:])
        outputs = in_batches(lambda batch: family.outputs(rest(batch)).cpu(), tokens)
        return self._pruner.task.canonical(current_group().all_gather(outputs))

    def _at_size(self, image_size: int) -> tuple[list[Tensor], Tensor]:
        """The calibration trace and the selection tokens. Only the last size is kept, to bound memory."""
        if image_size not in self._resized:
            self._resized.clear()
            calibration, selection = (
                embed(self._pruner, each, image_size)[0] for each in self._images_at(image_size)
            )
            self._resized[image_size] = list(dense_trace(self._pruner, calibration)), selection
        return self._resized[image_size]


def screened_images(selection_images: int) -> int:
    return min(max(int(SCREENED_SHARE * selection_images), MIN_SCREENED), selection_images)


def embed(pruner: Pruner, images: Images, image_size: int | None = None) -> tuple[Tensor, Tensor]:
    """The tokens that enter the dense model's first block, and the labels, of this process's images."""
    stem = adapt(pruner.family.stem(image_size)) if image_size else pruner.family
    tokens, labels = run_over(stem.embed, current_group().shard_images(images), pruner.device)
    return tokens.to(pruner.device), labels
