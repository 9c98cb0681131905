"""The environments whose rewards come from a table of really pruned and scored plans."""

import numpy as np

from vitprune.core.config import DEPTH_ENV
from vitprune.core.plan import Floats
from vitprune.envs.episodes import Episodes, State
from vitprune.envs.plan_env import PlanEnv, TargetLike
from vitprune.envs.site_episodes import SiteEpisodes
from vitprune.envs.site_lookahead import SiteLookaheadEpisodes
from vitprune.envs.tasks import Tasks
from vitprune.predictor.measured import MeasuredPlans, all_masks
from vitprune.predictor.pareto import pareto_set
from vitprune.predictor.problem import Problem
from vitprune.store import bundled


class MeasuredPlansEnv(PlanEnv):
    """ViTPrune-v0 with measured rewards. The agent still observes predictions, which can mislead it.

    The actions and the observations are those of `ViTPruneEnv`, on the profile that a run would have. The
    rewards sum to the plan's measured accuracy in percent, less the same penalty for a miss. Speed-ups are
    predicted. A target may limit `speedup`, `budget` and `max_size_mb`.

    The last `info` adds `measured_accuracy` and `regret`: the points by which the return falls short of the
    best that any plan gives.
    """

    def __init__(
        self, table: str, target: TargetLike = None, render_mode: str | None = None, lookahead: bool = False
    ) -> None:
        self._table = bundled.open_table(table)
        super().__init__(Tasks(self._table.profile, DEPTH_ENV), target, render_mode, lookahead)

    def _episodes_of(self, problem: Problem) -> Episodes:
        return (MeasuredLookaheadEpisodes if self._lookahead else MeasuredEpisodes)(problem, self._table)


class MeasuredEpisodes(SiteEpisodes):
    """Episodes that observe a problem's predictions, and are rewarded by a table."""

    limit_names = ("speedup", "budget", "max_size_mb")

    def __init__(self, problem: Problem, table: MeasuredPlans) -> None:
        super().__init__(problem)
        self._truth, self._masks = table.problem, all_masks(table.profile.depth)
        self._front = pareto_set(self._truth, self._masks)

    def final_info(self) -> dict[str, np.ndarray]:
        truth, own = self._truth, self._truth.outcome(self.rows)
        # Several limits are the same for all episodes, and their best plan need not lie on a front.
        has_several = (~np.isnan(self.limits[0])).sum() > 1
        rivals, limits = (self._masks, self.limits[:1]) if has_several else (self._front, self.limits)
        best = truth.predict(rivals, limits[:, None]).objective.max(axis=1)
        regret = best - truth.judge(own, self.limits).objective
        return super().final_info() | {"measured_accuracy": own.accuracy, "regret": regret}

    def _value(self, state: State) -> Floats:
        return self._truth.outcome(self.rows).accuracy


class MeasuredLookaheadEpisodes(MeasuredEpisodes, SiteLookaheadEpisodes):
    """The same, with a predicted rollout of each action in the observation."""
