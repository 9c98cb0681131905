"""All that a searcher of widths and precisions sees, and the objective that they share."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.joint import JointProfile
from vitprune.core.plan import PRECISIONS, Floats
from vitprune.core.problem import penalty
from vitprune.core.storage import coerce
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.predictor.joint.costs import Costs
from vitprune.predictor.joint.fidelity import Fidelity
from vitprune.predictor.joint.space import EVERY_LEVER, Choices, Space


@dataclass(frozen=True)
class Reward:
    """`target` is the predicted accuracy. `product` is HAD-MC's: that, times powers of both gains."""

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

    @property
    def objective(self) -> Floats:
        return self.value - penalty(self.shortfall)


@dataclass(frozen=True, eq=False)
class JointProblem:
    """`learn_channels` needs weights. It gives DECORE's score for every channel of each group."""

    space: Space
    costs: Costs
    fidelity: Fidelity
    target: Target
    reward: Reward = Reward()
    learn_channels: Callable[[], Sequence[Floats]] | None = None

    @classmethod
    def of(
        cls,
        profile: JointProfile,
        target: Target,
        levers: Collection[str] = EVERY_LEVER,
        reward: Reward = Reward(),
    ) -> "JointProblem":
        space = Space(profile, levers)
        return cls(space, Costs(space), Fidelity(space), target, reward)

    @cached_property
    def limits(self) -> Floats:
        """The greatest shares that the target allows."""
        target, dense_bytes = self.target, self.space.profile.size_bytes
        return np.array(
            [
                1 / target.speedup if target.speedup else math.inf,
                1 - target.fewer_params / 100 if target.fewer_params else math.inf,
                target.max_size_mb * BYTES_PER_MB / dense_bytes if target.max_size_mb else math.inf,
            ]
        )

    def outcome(self, choices: Choices) -> Outcome:
        shapes, costs = self.space.shapes(choices), self.costs
        latency, size = costs.latency_share(shapes), costs.size_bytes(shapes) / self.space.profile.size_bytes
        shares = np.maximum(np.stack([latency, costs.params_share(shapes), size], axis=-1), 1e-6)
        error = self.fidelity.squared_error(choices, shapes)
        value = self.reward.value(self.fidelity.accuracy(error), shares[..., 0], shares[..., 2])
        return Outcome(error, shares, value, np.maximum(shares - self.limits, 0).sum(axis=-1))

    def burden(self, outcome: Outcome) -> Floats:
        """What the target wants less of; the latency, if it names nothing."""
        weights = 1 / self.limits
        return outcome.shares @ weights if weights.any() else outcome.shares[..., 0]

    @cached_property
    def leanest(self) -> Choices:
        """Descents from each precision, since a lone int8 layer among floats can be slower than either."""
        starts = self.space.meaning[:, -len(PRECISIONS) :].T
        return min(map(self._descend, starts), key=lambda choices: float(self.burden(self.outcome(choices))))

    def _descend(self, choices: Choices) -> Choices:
        for _ in range(4 * len(choices)):
            steps = self.space.neighbours(choices)
            burdens = self.burden(self.outcome(steps))
            if burdens.min() >= self.burden(self.outcome(choices)) - 1e-9:
                break
            choices = steps[burdens.argmin()]
        return choices
