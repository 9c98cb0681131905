"""The problem of JointCompress-v0: each layer's width and precision."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile
from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.core.storage import coerce
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.predictor.base import Prediction, Problem
from vitprune.predictor.layers.accuracy import LayerAccuracy
from vitprune.predictor.layers.actions import EVERY_LEVER, Choices, LayerActions
from vitprune.predictor.layers.costs import Costs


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
    """`shares` has the latency, the parameters and the size on its last axis, over the dense model's."""

    squared_error: Floats
    shares: Floats
    value: Floats
    shortfall: Floats


@dataclass(frozen=True, eq=False)
class LayerProblem(Problem):
    """A problem whose rows are the layers' actions. `learn_channels` gives DECORE's scores for each group."""

    actions: LayerActions
    costs: Costs
    accuracy_model: LayerAccuracy
    target: Target
    reward: Reward = Reward()
    learn_channels: Callable[[], Sequence[Floats]] | None = None

    evaluations_per_round = 1

    @classmethod
    def of(
        cls,
        profile: JointProfile,
        target: Target,
        levers: Collection[str] = EVERY_LEVER,
        reward: Reward = Reward(),
    ) -> "LayerProblem":
        actions = LayerActions(profile, levers)
        return cls(actions, Costs(actions), LayerAccuracy(actions), target, reward)

    @property
    def steps(self) -> int:
        return len(self.actions)

    @property
    def dense_accuracy(self) -> float:
        return self.actions.profile.accuracy

    @property
    def greatest_speedup(self) -> float:
        return max(float(self.predict(self.smallest).speedup), 1.0)

    @property
    def maximises_accuracy(self) -> bool:
        return self.reward.reward == "target"

    def predict(self, rows: Choices) -> Prediction:
        error, shares, value, shortfall = self.outcome(rows)
        accuracy = np.where(self.actions.lacks_attention(rows), 0.0, self.accuracy_model.accuracy(error))
        return Prediction(accuracy, 1 / shares[..., 0], value, shortfall)

    def encode(self, plan: Plan) -> Choices:
        return self.actions.choices(plan)

    def decode(self, row: Choices) -> Plan:
        return self.actions.plan(row)

    def options(self, step: int) -> Choices:
        return self.actions.options(step)

    def check_reachable(self) -> None:
        _, (latency, params, size), _, shortfall = self.outcome(self.smallest)
        if shortfall > 0:
            raise InputError(
                f"The target, {self.target}, is out of reach. The smallest model is predicted to be "
                f"{math.floor(100 / latency) / 100:.2f}x faster, with {math.floor(100 * (1 - params))}% "
                f"fewer parameters and {size * self.actions.profile.size_bytes / BYTES_PER_MB:.3g} MB. "
                "Ask for less, or allow more --levers."
            )

    @cached_property
    def limits(self) -> Floats:
        """The greatest shares that the target allows."""
        target, dense_bytes = self.target, self.actions.profile.size_bytes
        return np.array(
            [
                1 / target.speedup if target.speedup else math.inf,
                1 - target.fewer_params / 100 if target.fewer_params else math.inf,
                target.max_size_mb * BYTES_PER_MB / dense_bytes if target.max_size_mb else math.inf,
            ]
        )

    def outcome(self, choices: Choices) -> Outcome:
        shapes, costs = self.actions.shapes(choices), self.costs
        latency = costs.latency_share(shapes)
        size = costs.size_bytes(shapes) / self.actions.profile.size_bytes
        shares = np.maximum(np.stack([latency, costs.params_share(shapes), size], axis=-1), 1e-6)
        error = self.accuracy_model.squared_error(choices, shapes)
        value = self.reward.value(self.accuracy_model.accuracy(error), shares[..., 0], shares[..., 2])
        return Outcome(error, shares, value, np.maximum(shares - self.limits, 0).sum(axis=-1))

    def cost(self, outcome: Outcome) -> Floats:
        """The quantity that the target limits; the latency, if it names nothing."""
        weights = 1 / self.limits
        return outcome.shares @ weights if weights.any() else outcome.shares[..., 0]

    @cached_property
    def smallest(self) -> Choices:
        """The plan of least cost, by descents from each precision: a lone int8 layer can be slower."""
        starts = self.actions.effective[:, -len(PRECISIONS) :].T
        return min(map(self._descend, starts), key=lambda choices: float(self.cost(self.outcome(choices))))

    def _descend(self, choices: Choices) -> Choices:
        for _ in range(4 * len(choices)):
            steps = self.actions.neighbours(choices)
            neighbours = self.cost(self.outcome(steps))
            if neighbours.min() >= self.cost(self.outcome(choices)) - 1e-9:
                break
            choices = steps[neighbours.argmin()]
        return choices
