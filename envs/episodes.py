"""The stepping that both environments share: an episode gives each unit an option, one after another."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
from numpy.typing import NDArray

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats, Masks
from vitprune.core.target import Target
from vitprune.predictor.problem import Outcome, Problem, penalty
from vitprune.predictor.units import Rows

Observations = NDArray[np.float32]
OBSERVATION_BOUND = 5.0
# A drawn target is one at which a plan is known that loses at most this share of the accuracy.
WORKING_LOSS = 0.1
# Drawn targets reach at least this speed-up, so that even a fragile model poses a choice.
LEAST_TOP_SPEEDUP = 1.1


class State(NamedTuple):
    """The columns of an observation, the plan so far, and the shortfall that is certain by now."""

    columns: list[Any]
    now: Outcome
    shortfall: Floats


class Episodes(ABC):
    """Any number of episodes in lockstep. A subclass says what they observe.

    Attributes:
        returns_dense_value: Whether an episode's rewards sum to its plan's value, or to the change in it.
        rows: Each episode's plan so far, with the units still to come left dense.
        limits: Each episode's `Target.limits`.
        position: The number of steps taken.
        is_success: Whether each finished episode meets its target.
    """

    action_count: ClassVar[int]
    observation_size: ClassVar[int]
    limit_names: ClassVar[tuple[str, ...]]
    returns_dense_value: ClassVar[bool]

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @abstractmethod
    def render(self, index: int, mode: str) -> str | NDArray[np.uint8]: ...

    @abstractmethod
    def _state(self) -> State: ...

    @abstractmethod
    def _good_plans(self) -> Rows:
        """Returns quickly found plans of many speeds."""

    @classmethod
    def spaces(cls) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        """Returns the observation space and the action space."""
        box = gymnasium.spaces.Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, (cls.observation_size,), np.float32)
        return box, gymnasium.spaces.Discrete(cls.action_count)

    @property
    def done(self) -> bool:
        return self.position == self.problem.steps

    def toward(self, target: Target) -> "Episodes":
        """Returns episodes that can be given limits of the kinds that this target has."""
        return self

    def working_speedup(self) -> float:
        """Returns the greatest speed-up at which a plan is known that still works."""
        outcome = self.problem.outcome(self._good_plans())
        speedups = 1 / outcome.latency_share[~outcome.lacks_attention]
        works = outcome.drop_points[~outcome.lacks_attention] <= WORKING_LOSS * abs(
            self.problem.profile.accuracy
        )
        return float(max(speedups[works].max(initial=1), min(speedups.max(initial=1), LEAST_TOP_SPEEDUP)))

    def reset(self, count: int, limits: Floats | None = None) -> Observations:
        """Starts episodes toward the problem's target, or each toward its own row of `limits`."""
        self.limits = np.tile(self.problem.limits, (count, 1)) if limits is None else limits
        self.position, self.rows = 0, np.tile(self.problem.units.dense, (count, 1))
        self._rewarded, state = np.zeros(count), self._state()
        self.dense_value = self._value(state)
        return _observations(state)

    def step(self, actions: np.ndarray) -> tuple[Observations, Floats]:
        """Returns the observations, and each action's reward: the change that it made to the plan's value."""
        self.rows[:, self.position] = self._taken(actions)
        self.position += 1
        state = self._state()
        self.is_success: Masks = state.shortfall == 0
        unpaid = 0 if self.done and self.returns_dense_value else self.dense_value
        total = self._value(state) - penalty(state.shortfall) - unpaid
        rewards, self._rewarded = total - self._rewarded, total
        return _observations(state), rewards

    def final_info(self) -> dict[str, np.ndarray]:
        """Returns the last `info` of the episodes, as columns."""
        prediction = self.problem.predict(self.rows)
        return {
            "plan": np.array([self.problem.decode(row) for row in self.rows]),
            "predicted_accuracy": prediction.accuracy,
            "predicted_speedup": prediction.speedup,
            "is_success": self.is_success,
        }

    def checked_actions(self, actions: Any, count: int) -> np.ndarray:
        flat = np.ravel(actions)
        if len(flat) != count or not np.isin(flat, range(self.action_count)).all():
            raise InputError(
                f"An action is a whole number from 0 to {self.action_count - 1}, not {actions!r}."
            )
        return flat.astype(int)

    def _taken(self, actions: np.ndarray) -> Rows:
        """Returns the option that each action gives the present unit."""
        return self.problem.units.effective[self.position, np.asarray(actions, dtype=int)]

    def _value(self, state: State) -> Floats:
        return self.problem.judge(state.now, self.limits).value


def _observations(state: State) -> Observations:
    return np.column_stack(state.columns).clip(-OBSERVATION_BOUND, OBSERVATION_BOUND).astype(np.float32)
