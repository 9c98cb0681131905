"""All that a searcher sees, and the objective that every searcher shares."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from vitprune.core.plan import ATTENTION_SITES, Floats, Masks, Plan
from vitprune.core.target import Target

# Values lie in 0..100, so this much puts every plan that misses below every plan that does not.
MISS_PENALTY = 100.0
SPEEDUP, DROP, BUDGET, SIZE = range(4)


class AccuracyModel(Protocol):
    def accuracy(self, masks: Masks) -> Floats:
        """Predicted accuracy in percent."""

    def points(self, masks: Masks) -> Floats:
        """Rises with the accuracy, and is a sum of terms for the counts and for the sites."""

    def uncertainty(self, masks: Masks) -> Floats:
        """Greater where the samples say less."""

    @property
    def reach(self) -> int:
        """The sites of one term lie at most this far apart."""


class CostModel(Protocol):
    @property
    def depth(self) -> int: ...

    @property
    def greatest_speedup(self) -> float: ...

    def speedup(self, masks: Masks) -> Floats: ...

    def size_mb(self, masks: Masks) -> Floats: ...


@dataclass(frozen=True)
class Policy:
    """A trained agent's weights, and the versions of the observation and of the network."""

    weights: dict[str, np.ndarray]
    observation_version: int
    network: int


@dataclass(frozen=True)
class Outcome:
    """Predictions for an array of plans. Shares are of the dense model's figure, or of all sites."""

    accuracy: Floats
    drop_points: Floats
    latency_share: Floats
    size_share: Floats
    removed_share: Floats
    # With no attention layer left, tokens never mix, and a class token never sees the image.
    blind: Masks


@dataclass(frozen=True)
class Problem:
    """`predictor` knows which sites go; `count_predictor` is MAP alone, which knows only how many.

    `learn_scores` is MAP's step 2 and needs weights. Given how many attention layers and GELUs
    must go, it returns a score for each site, lowest for those to remove.

    Every plan shares one `setting` of image size and token merging, which itself loses `setting_points`.
    """

    predictor: AccuracyModel
    count_predictor: AccuracyModel
    costs: CostModel
    target: Target
    learn_scores: Callable[[int, int], Floats] | None = None
    setting: Plan = Plan()
    setting_points: float = 0.0

    @property
    def sites(self) -> int:
        return 2 * self.costs.depth

    @cached_property
    def dense_accuracy(self) -> float:
        return float(self.predictor.accuracy(np.zeros(self.sites, dtype=bool)))

    @cached_property
    def dense_size_mb(self) -> float:
        return float(self.costs.size_mb(np.zeros(self.sites, dtype=bool)))

    def outcome(self, masks: Masks) -> Outcome:
        accuracy = np.maximum(self.predictor.accuracy(masks) - self.setting_points, 0)
        return Outcome(
            accuracy=accuracy,
            drop_points=self.dense_accuracy - accuracy,
            latency_share=1 / self.costs.speedup(masks),
            size_share=self.costs.size_mb(masks) / self.dense_size_mb,
            removed_share=masks.mean(axis=-1),
            blind=np.asarray(masks[ATTENTION_SITES].all(axis=-1)),
        )

    def gaps(self, outcome: Outcome, limits: Floats) -> Floats:
        """How far each plan is from each of the four limits: above 0 when short of it, 0 when it is unset."""
        gaps = np.stack(
            [
                outcome.latency_share - 1 / limits[..., SPEEDUP],
                (outcome.drop_points - limits[..., DROP]) / 100,
                limits[..., BUDGET] / self.sites - outcome.removed_share,
                outcome.size_share - limits[..., SIZE] / self.dense_size_mb,
            ],
            axis=-1,
        )
        return np.where(np.isnan(gaps), 0.0, gaps.round(12))

    def shortfall(self, masks: Masks) -> Floats:
        """0 for a plan that is predicted to meet the target, and more the further it is from it."""
        return self._shortfall(self.outcome(masks), self.target.limits())

    def objective(self, masks: Masks, limits: Floats | None = None) -> Floats:
        """Under the problem's own target, or under `limits`, which broadcast against the plans."""
        outcome, limits = self.outcome(masks), self.target.limits() if limits is None else limits
        return value(outcome, limits) - penalty(self._shortfall(outcome, limits))

    def _shortfall(self, outcome: Outcome, limits: Floats) -> Floats:
        gaps = self.gaps(outcome, limits)
        return total_shortfall(gaps, gaps, outcome.blind)


def value(outcome: Outcome, limits: Floats) -> Floats:
    """Accuracy; or the percentage of latency saved, when the drop is the only limit."""
    is_set = ~np.isnan(limits)
    wants_fastest = is_set[..., DROP] & (is_set.sum(axis=-1) == 1)
    return np.where(wants_fastest, 100 * np.clip(1 - outcome.latency_share, 0, 1), outcome.accuracy)


def total_shortfall(least_cut: Floats, most_cut: Floats, blind: Masks) -> Floats:
    """What is missed for certain, given the gaps of the least and the most that may yet be removed."""
    too_little = np.maximum(most_cut[..., [SPEEDUP, BUDGET, SIZE]], 0).sum(axis=-1)
    too_much = np.maximum(least_cut[..., DROP], 0) + np.maximum(-least_cut[..., BUDGET], 0)
    return too_little + too_much + blind


def penalty(shortfall: Floats) -> Floats:
    return np.where(shortfall > 0, MISS_PENALTY * (1 + shortfall), 0.0)
