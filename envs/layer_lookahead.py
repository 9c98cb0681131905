"""The episodes of JointCompress-v0 under `lookahead`, whose observation has a rollout of each action."""

import numpy as np

from vitprune.core.plan import Floats
from vitprune.envs.bisection import bisect
from vitprune.envs.episodes import State
from vitprune.envs.layer_episodes import LayerEpisodes
from vitprune.predictor.problem import shares_of
from vitprune.predictor.units import Rows

# A difference of about this share of the cost decides between two actions.
DECISIVE_COST = 1e-3


class LayerLookaheadEpisodes(LayerEpisodes):
    observation_size = LayerEpisodes.observation_size + 2 * LayerEpisodes.action_count

    def _state(self) -> State:
        state = super()._state()
        if self.done:
            return state._replace(columns=[*state.columns, np.zeros((len(self.rows), 2 * self.action_count))])
        problem, (multipliers, completed) = self.problem, self._completions()
        plans = np.repeat(completed[:, None], len(self._options), axis=1)
        plans[..., self.position] = self._options
        outcome, whole = problem.outcome(plans), problem.cost(problem.outcome(completed))[:, None]
        lagrangian = outcome.squared_error / multipliers[:, None] + problem.cost(outcome)
        reduced_cost = (lagrangian - lagrangian.min(axis=1, keepdims=True)) / whole
        excess = (shares_of(outcome) / problem.allowed_shares(self.limits[:, None]) - 1).max(axis=-1)
        columns = [np.arcsinh(each[:, self._option_of] / DECISIVE_COST) for each in (reduced_cost, excess)]
        return state._replace(columns=state.columns + columns)

    def _completions(self) -> tuple[Floats, Rows]:
        """Each episode's least multiplier whose later actions meet the target, and the plan with them."""
        multipliers, optima = self._optima
        is_decided = np.arange(self.problem.steps) < self.position

        def completed(indices: np.ndarray) -> Rows:
            return np.where(is_decided, self.rows, optima[indices])

        least = bisect(
            lambda indices: self.problem.predict(completed(indices), self.limits).shortfall > 0,
            (len(self.rows),),
            len(optima),
        )
        return multipliers[least], completed(least)
