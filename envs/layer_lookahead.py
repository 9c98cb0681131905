"""The dynamics of JointCompress-v1, whose observation has a rollout of each action."""

from functools import cached_property

import numpy as np

from vitprune.core.plan import Floats
from vitprune.envs.base import OBSERVATION_BOUND, Observations
from vitprune.envs.bisection import bisect
from vitprune.envs.layer_dynamics import LayerEpisodes
from vitprune.predictor.layers.actions import ACTIONS, Choices
from vitprune.predictor.layers.relaxation import relaxed_optima

# A difference of about this share of the cost decides between two actions.
DECISIVE_COST = 1e-3


class LayerLookaheadEpisodes(LayerEpisodes):
    observation_size = LayerEpisodes.observation_size + 2 * ACTIONS

    @cached_property
    def _optima(self) -> tuple[Floats, Choices]:
        return relaxed_optima(self.problem)

    def _observe(self) -> Observations:
        observations = super()._observe()
        if self.done:
            return np.pad(observations, ((0, 0), (0, 2 * ACTIONS)))
        problem, (multipliers, completed) = self.problem, self._completions()
        plans = np.repeat(completed[:, None], len(self._options), axis=1)
        plans[..., self.position] = self._options
        outcome, whole = problem.outcome(plans), problem.cost(problem.outcome(completed))[:, None]
        lagrangian = outcome.squared_error / multipliers[:, None] + problem.cost(outcome)
        reduced_cost = (lagrangian - lagrangian.min(axis=1, keepdims=True)) / whole
        excess = (outcome.shares / problem.limits - 1).max(axis=-1)
        columns = [np.arcsinh(each[:, self._option_of] / DECISIVE_COST) for each in (reduced_cost, excess)]
        lookahead = np.hstack(columns).clip(-OBSERVATION_BOUND, OBSERVATION_BOUND)
        return np.hstack([observations, lookahead], dtype=np.float32)

    def _completions(self) -> tuple[Floats, Choices]:
        """Each episode's least multiplier whose later actions meet the target, and the plan with them."""
        multipliers, optima = self._optima
        is_decided = np.arange(self.problem.steps) < self.position

        def completed(indices: np.ndarray) -> Choices:
            return np.where(is_decided, self.rows, optima[indices])

        least = bisect(
            lambda indices: self.problem.outcome(completed(indices)).shortfall > 0,
            (len(self.rows),),
            len(optima),
        )
        return multipliers[least], completed(least)
