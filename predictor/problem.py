"""The search problem: all that a searcher or an environment sees of a model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.layout import REMOVED
from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks, Plan, Precision
from vitprune.core.profile import Profile
from vitprune.core.storage import coerce
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.predictor.accuracy import RESIDUAL_STD, Accuracy, AccuracyModel
from vitprune.predictor.latency import LatencyModel
from vitprune.predictor.units import EVERY_LEVER, Layers, Rows, Sites, Units

# The places in `Target.limits`.
SPEEDUP, DROP, BUDGET, SIZE, PARAMS = range(5)
# The limits that more cutting helps to meet.
NEEDS_CUTS = [SPEEDUP, BUDGET, SIZE, PARAMS]
# Values lie in 0..100, so this much puts every plan that misses below every plan that does not.
MISS_PENALTY = 100.0


@dataclass(frozen=True)
class Reward:
    """A plan's value: its accuracy or, as HAD-MC's `product`, that times powers of both gains."""

    reward: Literal["target", "product"] = "target"
    latency_power: float = 0.07
    size_power: float = 0.02

    def __post_init__(self) -> None:
        if not (0 <= self.latency_power <= 1 and 0 <= self.size_power <= 1):
            raise InputError("latency_power and size_power are from 0 to 1.")

    def value(
        self, accuracy: Floats | float, latency_share: Floats | float, size_share: Floats | float
    ) -> Floats:
        if self.reward == "target":
            return np.asarray(accuracy)
        return np.asarray(accuracy / (latency_share**self.latency_power * size_share**self.size_power))

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Reward":
        try:
            return coerce(cls, dict(arguments))
        except InputError as error:
            raise InputError(f"--env-kwargs takes reward, latency_power and size_power: {error}") from None


class Outcome(NamedTuple):
    """The predicted figures of an array of plans. Shares are of the dense model's figure, or of all sites.

    With no attention layer left, tokens never mix, and a class token never sees the image.
    """

    squared_error: Floats
    accuracy: Floats
    drop_points: Floats
    latency_share: Floats
    size_share: Floats
    params_share: Floats
    removed_share: Floats
    lacks_attention: Masks

    def at(self, index: Any) -> "Outcome":
        return Outcome(*(part[index] for part in self))


@dataclass(frozen=True)
class Prediction:
    """How well an array of plans is predicted to serve a target.

    Attributes:
        accuracy: In percent, after the quick repair.
        speedup: Over the dense model.
        value: What the search maximises among the plans that meet the target.
        shortfall: 0 for a plan that meets the target, and more the further it is from it.
    """

    accuracy: Floats
    speedup: Floats
    value: Floats
    shortfall: Floats

    @property
    def objective(self) -> Floats:
        return self.value - penalty(self.shortfall)


@dataclass(frozen=True, eq=False)
class Problem:
    """A target, and the predictors that are fitted to a profile. It needs no weights.

    Attributes:
        ranking: A score for each site. With it, a row stands for the one that removes as many sites of each
            kind, with the lowest scores.
        learn_sites: Gives such scores for the numbers of attention layers and GELUs that must go. It is
            BoundaryDPT's step 2, and needs the model.
        learn_channels: Gives DECORE's scores for each group's channels, and needs the model too.
    """

    units: Units
    latency_model: LatencyModel
    accuracy_model: Accuracy
    target: Target = Target()
    reward: Reward = Reward()
    ranking: Floats | None = None
    learn_sites: Callable[[int, int], Floats] | None = None
    learn_channels: Callable[[], Sequence[Floats]] | None = None

    @classmethod
    def of(
        cls,
        profile: Profile,
        target: Target = Target(),
        levers: Collection[str] = EVERY_LEVER,
        reward: Reward = Reward(),
        pinned: Precision | None = None,
    ) -> "Problem":
        """Fits both predictors to a profile."""
        units = (Sites if profile.has_sites else Layers)(profile, levers, pinned)
        return cls(units, LatencyModel(units), AccuracyModel(units), target, reward)

    @property
    def profile(self) -> Profile:
        return self.units.profile

    @property
    def steps(self) -> int:
        """The length of a row, and of an episode."""
        return len(self.units)

    @property
    def greatest_speedup(self) -> float:
        return float(self.predict(self.smallest).speedup)

    @property
    def maximises_accuracy(self) -> bool:
        """Whether a plan's value is its accuracy alone."""
        return self.reward.reward == "target" and not self.target.wants_fastest

    @cached_property
    def limits(self) -> Floats:
        return self.target.limits()

    def predict(self, rows: Rows, limits: Floats | None = None) -> Prediction:
        """Returns the predictions under the target, or under `limits`, which broadcast against the rows."""
        return self.judge(self.outcome(rows), limits)

    def encode(self, plan: Plan) -> Rows:
        return self.units.encode(plan)

    def decode(self, row: Rows) -> Plan:
        return self.units.decode(row)

    def options(self, step: int) -> Rows:
        """Returns the distinct values that a row can have at this step."""
        return self.units.options(step)

    def canonical(self, rows: Rows) -> Rows:
        """Returns the rows that these stand for."""
        return rows if self.ranking is None else lowest_first(self.ranking, rows)

    def uncertainty(self, rows: Rows) -> Floats:
        return self.accuracy_model.uncertainty(self.units.shapes(rows))

    def error_points(self, rows: Rows) -> Floats:
        """Returns the standard deviation of each plan's predicted accuracy."""
        outcome, spread = self.outcome(rows), np.exp(np.hypot(self.uncertainty(rows), RESIDUAL_STD))
        low, high = (
            self.accuracy_model.accuracy(outcome.squared_error * each) for each in (spread, 1 / spread)
        )
        return (high - low) / 2

    def outcome(self, rows: Rows) -> Outcome:
        shapes, costs = self.units.shapes(self.canonical(rows)), self.latency_model
        accuracy = self.accuracy_model.accuracy(error := self.accuracy_model.squared_error(shapes))
        return Outcome(
            squared_error=error,
            accuracy=accuracy,
            drop_points=self.profile.accuracy - accuracy,
            latency_share=costs.latency_share(shapes).clip(min=1e-6),
            size_share=costs.size_share(shapes).clip(min=1e-6),
            params_share=costs.params_share(shapes),
            removed_share=(shapes.levels == REMOVED).sum(axis=-1) / self.steps,
            lacks_attention=shapes.last_attention < 0,
        )

    def judge(self, outcome: Outcome, limits: Floats | None = None) -> Prediction:
        """Returns how well an outcome serves the target, or any other `limits`."""
        limits = self.limits if limits is None else limits
        gaps, is_set = self.gaps(outcome, limits), ~np.isnan(limits)
        value = np.where(
            is_set[..., DROP] & (is_set.sum(axis=-1) == 1),
            100 * np.clip(1 - outcome.latency_share, 0, 1),
            self.reward.value(outcome.accuracy, outcome.latency_share, outcome.size_share),
        )
        # The accuracy model knows nothing of that collapse, and the penalty keeps the search from it.
        accuracy = np.where(outcome.lacks_attention, 0.0, outcome.accuracy)
        shortfall = total_shortfall(gaps, gaps, outcome.lacks_attention)
        return Prediction(accuracy, 1 / outcome.latency_share, value, shortfall)

    def gaps(self, outcome: Outcome, limits: Floats) -> Floats:
        """Returns how far each plan is from each limit: above 0 when short of it, and 0 if it is unset."""
        gaps = [
            outcome.latency_share - 1 / limits[..., SPEEDUP],
            (outcome.drop_points - limits[..., DROP]) / 100,
            limits[..., BUDGET] / self.steps - outcome.removed_share,
            outcome.size_share - limits[..., SIZE] * BYTES_PER_MB / self.profile.size_bytes,
            outcome.params_share - (1 - limits[..., PARAMS] / 100),
        ]
        stacked = np.stack(gaps, axis=-1)
        return np.where(np.isnan(stacked), 0.0, stacked.round(12))

    def allowed_shares(self, limits: Floats) -> Floats:
        """Returns the greatest shares of the latency, the parameters and the size that `limits` allow."""
        size = limits[..., SIZE] * BYTES_PER_MB / self.profile.size_bytes
        shares = np.stack([1 / limits[..., SPEEDUP], 1 - limits[..., PARAMS] / 100, size], axis=-1)
        return np.where(np.isnan(shares), np.inf, shares)

    def cost(self, outcome: Outcome, limits: Floats | None = None) -> Floats:
        """Returns the quantity that the target limits, or the latency if it limits none."""
        weights = 1 / self.allowed_shares(self.limits if limits is None else limits)
        return (shares_of(outcome) * weights).sum(axis=-1) if weights.any() else outcome.latency_share

    @cached_property
    def smallest(self) -> Rows:
        """The row of least cost, by a descent from each precision, since a lone int8 layer can be slower."""
        return min(map(self._descend, self.units.deepest), key=lambda row: float(self._cost_if_usable(row)))

    def _cost_if_usable(self, rows: Rows) -> Floats:
        outcome = self.outcome(rows)
        return self.cost(outcome) + 1e6 * outcome.lacks_attention

    def _descend(self, row: Rows) -> Rows:
        while True:
            costs = self._cost_if_usable(steps := self.units.neighbours(row))
            if costs.min() >= self._cost_if_usable(row) - 1e-9:
                return row
            row = steps[costs.argmin()]


def shares_of(outcome: Outcome) -> Floats:
    """Returns the shares of the latency, the parameters and the size, on the last axis."""
    return np.stack([outcome.latency_share, outcome.params_share, outcome.size_share], axis=-1)


def total_shortfall(least_cut: Floats, most_cut: Floats, lacks_attention: Masks) -> Floats:
    """Returns the shortfall that is certain, given the gaps of the least and the most that may yet be cut."""
    too_little = np.maximum(most_cut[..., NEEDS_CUTS], 0).sum(axis=-1)
    too_much = np.maximum(least_cut[..., DROP], 0) + np.maximum(-least_cut[..., BUDGET], 0)
    return too_little + too_much + lacks_attention


def penalty(shortfall: Floats) -> Floats:
    return np.where(shortfall > 0, MISS_PENALTY * (1 + shortfall), 0.0)


def lowest_first(scores: Floats, masks: Masks) -> Masks:
    """Returns plans that remove as many sites of each kind as `masks` do, but those of the lowest scores."""
    chosen = np.empty_like(masks)
    for kind in (ATTENTION_SITES, GELU_SITES):
        ranks = scores[kind].argsort(kind="stable").argsort()
        chosen[kind] = ranks < masks[kind].sum(axis=-1, keepdims=True)
    return chosen
