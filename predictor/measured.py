"""A tabular benchmark: every plan of a small model, really repaired and scored."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vitprune.core.layout import REMOVED
from vitprune.core.plan import Floats, Masks, Plan
from vitprune.core.profile import ImagePasses, Profile, Sample
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Rows, Shapes


def all_masks(depth: int) -> Masks:
    """Returns every plan, in the order of their binary numbers, with the first site as the highest bit."""
    return (np.arange(4**depth)[:, None] >> np.arange(2 * depth)[::-1]) % 2 == 1


def index_of(masks: Masks) -> Rows:
    """Returns the places of these plans in `all_masks`."""
    return np.asarray(masks @ 2 ** np.arange(masks.shape[-1])[::-1])


@dataclass(frozen=True, eq=False)
class MeasuredPlans:
    """The `profile` that searchers start from, and columns with an entry for each of `all_masks`.

    Attributes:
        top1: The accuracy in percent.
        screened_error: The logit error with no repair, and on few images.
    """

    profile: Profile
    passes: ImagePasses
    top1: Floats
    logit_error: Floats
    screened_error: Floats

    @cached_property
    def errors(self) -> Floats:
        """Each plan's `Sample.error`."""
        return self.logit_error * np.maximum(100 / np.maximum(self.top1, 1), 1)

    @cached_property
    def problem(self) -> Problem:
        """The problem whose accuracies are the table's own. Its latencies are predicted."""
        return replace(Problem.of(self.profile), accuracy_model=self)

    @cached_property
    def speedups(self) -> Floats:
        """Each plan's predicted speed-up, or 0 if it keeps no attention layer."""
        parts = map(self.problem.outcome, np.array_split(all_masks(self.profile.depth), 16))
        return np.concatenate([~each.lacks_attention / each.latency_share for each in parts])

    def sample(self, plan: Plan) -> Sample:
        row = index_of(plan.mask(self.profile.depth))
        return Sample(plan, float(self.top1[row]), origin="search", logit_error=float(self.logit_error[row]))

    def screen(self, plan: Plan) -> float:
        return float(self.screened_error[index_of(plan.mask(self.profile.depth))])

    def squared_error(self, shapes: Shapes) -> Floats:
        return 100 - self.top1[index_of(shapes.levels == REMOVED)]

    def accuracy(self, squared_error: Floats) -> Floats:
        return 100 - squared_error

    def uncertainty(self, shapes: Shapes) -> Floats:
        return np.zeros(shapes.levels.shape[:-1])
