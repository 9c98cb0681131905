"""The episodes of ViTPrune-v0 under `lookahead`: a rollout of each action, after Bertsekas et al."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from vitprune.core.plan import Masks
from vitprune.core.target import Target
from vitprune.envs.bisection import bisect
from vitprune.envs.episodes import State
from vitprune.envs.site_episodes import SiteEpisodes
from vitprune.predictor.descent import descend
from vitprune.predictor.problem import DROP, NEEDS_CUTS

# A difference of about this many points decides between the actions.
DECISIVE_POINTS = 0.25


class SiteLookaheadEpisodes(SiteEpisodes):
    observation_size = SiteEpisodes.observation_size + 7

    @cached_property
    def _prefixes(self) -> Masks:
        """The plans that greedy search goes through, from the dense model to the fastest."""
        return np.array(list(descend(replace(self.problem, target=Target()), self.problem.units.dense)))

    def _state(self) -> State:
        problem, state = self.problem, super()._state()
        outcome = problem.outcome(self._completions())
        prediction = problem.judge(outcome, self.limits)
        kept, removed = prediction.objective.max(axis=0)
        gaps = problem.gaps(outcome, self.limits).sum(axis=-1)
        gaps = np.take_along_axis(gaps, prediction.objective.argmax(axis=0)[None], axis=0)[0]
        columns = [
            np.arcsinh((removed - kept) / DECISIVE_POINTS),
            *(prediction.shortfall.min(axis=0) == 0),
            *np.arcsinh(gaps * problem.steps * 4),
            *np.arcsinh(prediction.value[0] - prediction.value[1]),
        ]
        return state._replace(columns=state.columns + columns)

    def _completions(self) -> Masks:
        """For both actions, the two plans between which later sites, in greedy's order, cross the limit."""
        problem, sites = self.problem, np.arange(self.problem.steps)
        starts = np.stack([self.rows, self.rows | (sites == self.position)])
        later = self._prefixes & (sites > self.position)
        later = later[np.unique(later.sum(axis=1), return_index=True)[1]]

        def is_before_limit(indices: np.ndarray) -> Masks:
            gaps = problem.gaps(problem.outcome(starts | later[indices]), self.limits)
            wants_fastest = np.isnan(self.limits[:, NEEDS_CUTS]).all(axis=1) & ~np.isnan(self.limits[:, DROP])
            return np.where(wants_fastest, gaps[..., DROP] <= 0, gaps[..., NEEDS_CUTS].max(axis=-1) > 0)

        first = bisect(is_before_limit, starts.shape[:2], len(later))
        return starts | later[np.stack([np.maximum(first - 1, 0), first])]
