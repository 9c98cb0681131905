"""The dynamics of ViTPrune-v1, whose observation has a rollout of each action, after Bertsekas et al."""

from dataclasses import replace

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.core.target import Target
from vitprune.envs.base import OBSERVATION_BOUND, Observations
from vitprune.envs.bisection import bisect
from vitprune.envs.site_dynamics import SiteEpisodes
from vitprune.predictor.sites.greedy_order import greedy_prefixes
from vitprune.predictor.sites.problem import BUDGET, DROP, SIZE, SPEEDUP, SiteProblem, wants_fastest

# A difference of about this many points decides between the actions.
DECISIVE_POINTS = 0.25


class SiteLookaheadEpisodes(SiteEpisodes):
    observation_size = SiteEpisodes.observation_size + 7

    def __init__(self, problem: SiteProblem) -> None:
        super().__init__(problem)
        self._prefixes = greedy_prefixes(replace(problem, target=Target()))

    def _observe(self) -> tuple[Observations, Floats]:
        observations, state_value = super()._observe()
        problem, plans = self.problem, self._completions()
        prediction = problem.predict(plans, self.limits)
        better = prediction.objective.argmax(axis=0)
        plans = np.take_along_axis(plans, better[None, ..., None], axis=0)[0]
        kept, removed = prediction.objective.max(axis=0)
        columns = [
            np.arcsinh((removed - kept) / DECISIVE_POINTS),
            *(prediction.shortfall.min(axis=0) == 0),
            *np.arcsinh(problem.gaps(problem.outcome(plans), self.limits).sum(axis=-1) * problem.steps * 4),
            *np.arcsinh(prediction.value[0] - prediction.value[1]),
        ]
        lookahead = np.column_stack(columns).clip(-OBSERVATION_BOUND, OBSERVATION_BOUND)
        return np.hstack([observations, lookahead], dtype=np.float32), state_value

    def _completions(self) -> Masks:
        """For both actions, the two plans between which later sites, in greedy's order, cross the limit."""
        problem, sites = self.problem, np.arange(self.problem.steps)
        starts = np.stack([self.rows, self.rows | (sites == self.position)])
        later = self._prefixes & (sites > self.position)
        later = later[np.unique(later.sum(axis=1), return_index=True)[1]]

        def is_before_limit(indices: np.ndarray) -> Masks:
            gaps = problem.gaps(problem.outcome(starts | later[indices]), self.limits)
            is_short = gaps[..., [SPEEDUP, BUDGET, SIZE]].max(axis=-1) > 0
            return np.where(wants_fastest(self.limits), gaps[..., DROP] <= 0, is_short)

        first = bisect(is_before_limit, starts.shape[:2], len(later))
        return starts | later[np.stack([np.maximum(first - 1, 0), first])]
