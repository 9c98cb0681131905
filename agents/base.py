"""What searchers are given and what they give back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vitprune.core.plan import Masks, Plan
from vitprune.core.problem import Policy, Problem
from vitprune.core.progress import NO_DEADLINE, Deadline, Progress
from vitprune.envs.lattice import Lattice


@dataclass(frozen=True)
class SearchOptions:
    """With a `lattice`, only the two counts are searched, and MAP alone predicts the accuracy."""

    proposals: int = 1
    seed: int = 0
    timesteps: int = 100_000
    trials: int = 300
    lattice: Lattice | None = None
    hyperparams: Mapping[str, Any] = field(default_factory=dict)
    deadline: Deadline = NO_DEADLINE


@dataclass(frozen=True)
class Proposals:
    """Distinct plans, best first."""

    plans: tuple[Plan, ...]
    policy: Policy | None = None


Searcher = Callable[[Problem, SearchOptions, Progress], Proposals]


class Shortlist:
    """The best distinct plans that a searcher has come across. `problem` is the one that it should solve."""

    def __init__(self, name: str, problem: Problem, options: SearchOptions, progress: Progress) -> None:
        self.problem = options.lattice.problem(problem) if options.lattice else problem
        self._name, self._options, self._progress = name, options, progress
        self._best = np.empty((0, problem.sites), dtype=bool)
        self._seen = 0

    def add(self, masks: Masks) -> None:
        self._seen += len(masks)
        if self._options.lattice:
            masks = self._options.lattice.snap(masks)
        candidates = np.unique(np.vstack([self._best, masks]), axis=0)
        order = np.lexsort((-self.problem.objective(candidates), self.problem.shortfall(candidates)))
        self._best = candidates[order[: self._options.proposals]]
        best_objective = float(self.problem.objective(self._best[0]))
        self._progress.scalar(f"search/{self._name}_best_predicted", best_objective, self._seen)

    def proposals(self, policy: Policy | None = None) -> Proposals:
        """Those that meet the target; or the nearest one, if none does."""
        best = self._best[: max(1, np.count_nonzero(self.problem.shortfall(self._best) == 0))]
        return Proposals(tuple(map(self.problem.setting.with_sites, best)), policy)
