"""Real evaluations in seconds: a plan is cut, repaired and scored on a few hundred images."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from vitprune.core.plan import Plan
from vitprune.pruning.cut import StandIn, Surgeon
from vitprune.pruning.families import vit
from vitprune.pruning.repair import dense_trace, in_batches, repair
from vitprune.pruning.score import Images, Reference, Score, run_over


class Judge:
    """Keeps the dense model's activations, so that a plan costs only the blocks from its first cut on."""

    def __init__(
        self, surgeon: Surgeon, stand_ins: Sequence[StandIn], calibration: Images, selection: Images
    ) -> None:
        self._surgeon, self._stand_ins = surgeon, stand_ins
        self.calibration_trace, self.calibration = self._record(calibration)
        self._selection_trace, self._selection = self._record(selection)

    @torch.no_grad()
    def score(self, plan: Plan) -> Score:
        if plan == Plan():
            return self._selection.score(self._selection.dense_logits)
        start = self._surgeon.first_change(plan)
        pruned = self._surgeon.cut(plan, self._stand_ins)
        repair(pruned, self._surgeon.dense, self.calibration_trace, start, quick=True)
        rest = pruned.blocks[start:]
        logits = in_batches(lambda tokens: vit.classify(pruned, rest(tokens)), self._selection_trace[start])
        return self._selection.score(logits)

    @torch.no_grad()
    def _record(self, images: Images) -> tuple[list[Tensor], Reference]:
        dense, device = self._surgeon.dense, self._surgeon.device
        tokens, labels = run_over(partial(vit.embed, dense), images, device)
        trace = list(dense_trace(self._surgeon, tokens.to(device)))
        return trace, Reference(in_batches(partial(vit.classify, dense), trace[-1]).cpu(), labels)
