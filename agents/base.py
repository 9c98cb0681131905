"""What searchers are given and what they give back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vitprune.agents.fronts import champions, distinct, keys, speed_front
from vitprune.core.config import Config
from vitprune.core.plan import Masks, Plan
from vitprune.core.problem import Policy, Problem
from vitprune.core.progress import NO_DEADLINE, Deadline, Progress
from vitprune.envs.lattice import Lattice


@dataclass(frozen=True)
class SearchOptions:
    """With a `lattice`, only the two counts are searched, and MAP alone predicts the accuracy.

    `evaluated` plans are not proposed again. PPO starts from `policy`, and takes it as it is when there are
    no `timesteps`. `whole_front` asks for the best plans at other speed-ups too.
    """

    proposals: int = 1
    seed: int = 0
    timesteps: int = Config.n_timesteps
    trials: int = Config.n_trials
    lattice: Lattice | None = None
    hyperparams: Mapping[str, Any] = field(default_factory=dict)
    deadline: Deadline = NO_DEADLINE
    evaluated: tuple[Plan, ...] = ()
    policy: Policy | None = None
    whole_front: bool = False


@dataclass(frozen=True)
class Proposals:
    """Distinct plans, best first. `front` is the searcher's best at every speed-up, slowest first.

    `policy` and `lattice` are what it learned, and need not learn again.
    """

    plans: tuple[Plan, ...]
    policy: Policy | None = None
    front: tuple[Plan, ...] = ()
    lattice: Lattice | None = None


Searcher = Callable[[Problem, SearchOptions, Progress], Proposals]


class Shortlist:
    """The best distinct plans that a searcher has come across. `problem` is the one that it should solve.

    `champions` are its best for other targets.
    """

    def __init__(self, name: str, problem: Problem, options: SearchOptions, progress: Progress) -> None:
        self.problem = options.lattice.problem(problem) if options.lattice else problem
        self._name, self._options, self._progress = name, options, progress
        masks = [plan.mask(problem.costs.depth) for plan in options.evaluated]
        self.evaluated: Masks = np.array(masks, dtype=bool).reshape(-1, problem.sites)
        self.champions: Masks = np.zeros((1, problem.sites), dtype=bool)
        self._best = np.empty((0, problem.sites), dtype=bool)
        self._seen = 0

    def add(self, masks: Masks) -> None:
        self._seen += len(masks)
        if self._options.lattice:
            masks = self._options.lattice.snap(masks)
        if self._options.whole_front:
            self.champions = champions(self.problem, distinct(np.vstack([self.champions, masks])))
        candidates = distinct(np.vstack([self._best, masks]))
        candidates = candidates[~np.isin(keys(candidates), keys(self.evaluated))]
        if len(candidates):
            objective = self.problem.objective(candidates)
            order = np.lexsort((-objective, self.problem.shortfall(candidates)))
            self._best = candidates[order[: self._options.proposals]]
            self._progress.scalar(f"search/{self._name}_best_predicted", objective[order[0]], self._seen)

    def proposals(self, policy: Policy | None = None) -> Proposals:
        """Those that meet the target; or the nearest one, if none does."""
        best = self._best[: max(1, np.count_nonzero(self.problem.shortfall(self._best) == 0))]
        front = speed_front(self.problem, self.champions) if self._options.whole_front else best[:0]
        as_plan = self.problem.setting.with_sites
        return Proposals(tuple(map(as_plan, best)), policy, tuple(map(as_plan, front)), self._options.lattice)
