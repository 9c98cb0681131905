"""The problem of ViTPrune-v0: which sites to remove."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from vitprune.core.plan import ATTENTION_SITES, Floats, Masks, Plan
from vitprune.core.target import Target
from vitprune.predictor.base import Prediction, Problem
from vitprune.predictor.sites.costs import PlanCosts

SPEEDUP, DROP, BUDGET, SIZE = range(4)


class AccuracyModel(Protocol):
    def accuracy(self, masks: Masks) -> Floats:
        """Predicted accuracy in percent."""

    def points(self, masks: Masks) -> Floats:
        """A score that rises with the accuracy, and is a sum of terms for the counts and for the sites."""

    def uncertainty(self, masks: Masks) -> Floats:
        """The posterior's standard deviation."""

    @property
    def reach(self) -> int:
        """The greatest distance between the sites of one term."""


@dataclass(frozen=True)
class Outcome:
    """Predictions for an array of plans. Shares are of the dense model's figure, or of all sites."""

    accuracy: Floats
    drop_points: Floats
    latency_share: Floats
    size_share: Floats
    removed_share: Floats
    # With no attention layer left, tokens never mix, and a class token never sees the image.
    lacks_attention: Masks


@dataclass(frozen=True)
class SiteProblem(Problem):
    """A problem whose rows are masks over the sites.

    `predictor` knows which sites go; `count_predictor` is MAP alone, which knows only how many.
    `learn_scores` is MAP's step 2 and needs weights. Given how many attention layers and GELUs
    must go, it returns a score for each site, lowest for those to remove.

    Every plan shares one `setting` of image size and token merging, which itself loses `setting_points`.
    """

    predictor: AccuracyModel
    count_predictor: AccuracyModel
    costs: PlanCosts
    target: Target
    learn_scores: Callable[[int, int], Floats] | None = None
    setting: Plan = Plan()
    setting_points: float = 0.0

    evaluations_per_round = 3

    @property
    def steps(self) -> int:
        return 2 * self.costs.depth

    @property
    def greatest_speedup(self) -> float:
        return self.costs.greatest_speedup

    @property
    def maximises_accuracy(self) -> bool:
        return not self.target.wants_fastest

    def predict(self, rows: Masks, limits: Floats | None = None) -> Prediction:
        """The predictions under the problem's target, or under `limits`, which broadcast against the rows."""
        outcome, limits = self.outcome(rows), self.target.limits() if limits is None else limits
        gaps = self.gaps(outcome, limits)
        shortfall = total_shortfall(gaps, gaps, outcome.lacks_attention)
        # The regression knows nothing of that collapse, and the penalty keeps the search from it.
        accuracy = np.where(outcome.lacks_attention, 0.0, outcome.accuracy)
        return Prediction(accuracy, 1 / outcome.latency_share, value(outcome, limits), shortfall)

    def encode(self, plan: Plan) -> Masks:
        return plan.mask(self.costs.depth)

    def decode(self, row: Masks) -> Plan:
        return self.setting.with_sites(row)

    def options(self, step: int) -> Masks:
        return np.array([False, True])

    def uncertainty(self, rows: Masks) -> Floats:
        return self.predictor.uncertainty(rows)

    @cached_property
    def dense_accuracy(self) -> float:
        return float(self.predictor.accuracy(np.zeros(self.steps, dtype=bool)))

    @cached_property
    def dense_size_mb(self) -> float:
        return float(self.costs.size_mb(np.zeros(self.steps, dtype=bool)))

    def outcome(self, masks: Masks) -> Outcome:
        accuracy = np.maximum(self.predictor.accuracy(masks) - self.setting_points, 0)
        return Outcome(
            accuracy=accuracy,
            drop_points=self.dense_accuracy - accuracy,
            latency_share=1 / self.costs.speedup(masks),
            size_share=self.costs.size_mb(masks) / self.dense_size_mb,
            removed_share=masks.mean(axis=-1),
            lacks_attention=np.asarray(masks[ATTENTION_SITES].all(axis=-1)),
        )

    def gaps(self, outcome: Outcome, limits: Floats) -> Floats:
        """How far each plan is from each of the four limits: above 0 when short of it, 0 when it is unset."""
        gaps = np.stack(
            [
                outcome.latency_share - 1 / limits[..., SPEEDUP],
                (outcome.drop_points - limits[..., DROP]) / 100,
                limits[..., BUDGET] / self.steps - outcome.removed_share,
                outcome.size_share - limits[..., SIZE] / self.dense_size_mb,
            ],
            axis=-1,
        )
        return np.where(np.isnan(gaps), 0.0, gaps.round(12))


def value(outcome: Outcome, limits: Floats) -> Floats:
    """Accuracy; or the percentage of latency saved, when the drop is the only limit."""
    return np.where(wants_fastest(limits), 100 * np.clip(1 - outcome.latency_share, 0, 1), outcome.accuracy)


def wants_fastest(limits: Floats) -> Masks:
    is_set = ~np.isnan(limits)
    return is_set[..., DROP] & (is_set.sum(axis=-1) == 1)


def total_shortfall(least_cut: Floats, most_cut: Floats, lacks_attention: Masks) -> Floats:
    """The shortfall that is certain, given the gaps of the least and the most that may yet be removed."""
    too_little = np.maximum(most_cut[..., [SPEEDUP, BUDGET, SIZE]], 0).sum(axis=-1)
    too_much = np.maximum(least_cut[..., DROP], 0) + np.maximum(-least_cut[..., BUDGET], 0)
    return too_little + too_much + lacks_attention
