"""JointCompress-v0's rules, for any number of episodes at once."""

from typing import Any

import gymnasium
import numpy as np

from vitprune.core.plan import PRECISIONS, Floats
from vitprune.core.problem import penalty
from vitprune.envs.dynamics import Observations
from vitprune.predictor.joint.problem import JointProblem, Outcome
from vitprune.predictor.joint.space import ACTIONS, Choices

SUMMARY = 10
BOUND = 5.0


def observation_space() -> gymnasium.Space[Any]:
    return gymnasium.spaces.Box(-BOUND, BOUND, (SUMMARY + 3 * ACTIONS,), np.float32)


class Episodes:
    """`choices` is the plan so far, with the layers still to come left as they are."""

    def __init__(self, problem: JointProblem, count: int) -> None:
        self.problem, self.layer = problem, 0
        self.choices = np.tile(problem.space.mildest, (count, 1))
        self.outcome = problem.outcome(self.choices)
        self._error_unit = float(problem.outcome(problem.leanest).squared_error) + 1e-12
        self._look_ahead()

    @property
    def done(self) -> bool:
        return self.layer == len(self.problem.space)

    def step(self, actions: Choices) -> Floats:
        """An action that would put the target out of reach gives way to the best one that would not."""
        rows, before = np.arange(len(self.choices)), self.outcome.value
        asked = self._option_of[actions]
        allowed = self._beyond_reach <= self._beyond_reach.min(axis=1, keepdims=True)
        taken = np.where(
            allowed[rows, asked], asked, np.where(allowed, self._after.value, -np.inf).argmax(axis=1)
        )
        self.choices[:, self.layer] = self._options[taken]
        self.outcome = Outcome(*(part[rows, taken] for part in self._after))
        self.layer += 1
        if self.done:
            return self.outcome.value - before - penalty(self.outcome.shortfall)
        self._look_ahead()
        return self.outcome.value - before

    def observe(self) -> Observations:
        problem, now, after = self.problem, self.outcome, self._after
        layers = len(problem.space)
        previous = self.choices[:, max(self.layer - 1, 0)] % len(PRECISIONS)
        summary = [
            self.layer / layers,
            np.sqrt(now.squared_error / self._error_unit),
            *now.shares.T,
            *(now.shares / problem.limits).T - 1,
            self.layer > 0 and previous == PRECISIONS.index("int8"),
            problem.space.profile.layers[min(self.layer, layers - 1)].is_convolution,
        ]
        harm = np.maximum(after.squared_error - now.squared_error[:, None], 0) / self._error_unit
        saved = problem.burden(now)[:, None] - problem.burden(after)
        by_option = (np.sqrt(layers * harm), np.cbrt(layers * saved), self._beyond_reach > 0)
        columns = [np.broadcast_to(each, len(self.choices))[:, None] for each in summary]
        columns += [each[:, self._option_of] * (not self.done) for each in by_option]
        return np.hstack(columns).clip(-BOUND, BOUND).astype(np.float32)

    def _look_ahead(self) -> None:
        problem, layer = self.problem, self.layer
        self._options, self._option_of = np.unique(problem.space.meaning[layer], return_inverse=True)
        plans = np.repeat(self.choices[:, None], len(self._options), axis=1)
        plans[..., layer] = self._options
        self._after = problem.outcome(plans)
        plans[..., layer + 1 :] = problem.leanest[layer + 1 :]
        self._beyond_reach = problem.outcome(plans).shortfall


def play(problem: JointProblem, actions: Choices) -> Choices:
    """The plans that these rows of actions end in."""
    episodes = Episodes(problem, len(actions))
    for column in actions.T:
        episodes.step(column)
    return episodes.choices
