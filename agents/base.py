"""The interface of a searcher, and its archive of plans."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from vitprune.agents.pareto import distinct, pareto_set, speed_front
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.policy import Policy
from vitprune.core.progress import SILENT, Progress
from vitprune.predictor.base import Problem, Rows

PROPOSALS = 12
ARCHIVED = 128


@dataclass(frozen=True)
class SearchOptions:
    """A searcher's settings.

    Attributes:
        timesteps: An agent's training steps in its first round.
        trials: The trials of TPE and of random search in each round.
        hyperparams: Further arguments for Stable-Baselines3's PPO.
        policy: A policy that PPO takes as it is.
        whole_front: Whether the first round also seeks the best plans at other targets. ViTPrune-v0 only.
        initial_policy: A policy that PPO's training starts from.
        draws_curve: Whether PPO's first round reports an evaluation curve, which takes time of its own.
    """

    seed: int = 0
    timesteps: int = Config.n_timesteps
    trials: int = Config.n_trials
    hyperparams: Mapping[str, Any] = field(default_factory=dict)
    policy: Policy | None = None
    whole_front: bool = False
    initial_policy: Policy | None = None
    draws_curve: bool = False


class Searcher(ABC):
    """A search method. Each round works on a newly fitted problem, and puts its plans into the archive.

    Attributes:
        problem_type: The problems that it can search.
        screens: Whether its proposals are screened on few images, so that only the best is evaluated.
        incumbent: The best plan that the search loop has measured.
        policy: The policy that it trained in the first round, if any.
        front: The first round's best plans at every speed-up, slowest first.
    """

    problem_type: ClassVar[type[Problem]] = Problem  # type: ignore[type-abstract]
    screens: ClassVar[bool] = False

    def __init__(
        self, name: str, options: SearchOptions = SearchOptions(), progress: Progress = SILENT
    ) -> None:
        self.name, self.options, self.progress = name, options, progress
        self.problem: Any = None
        self.evaluated: Collection[Plan] = ()
        self.incumbent: Plan | None = None
        self.rounds = self._seen = 0
        self._best_predicted = -np.inf
        self.policy: Policy | None = None
        self.front: tuple[Plan, ...] = ()
        self.best: Rows = np.empty(0)
        self.pareto: Rows = np.empty(0)

    @abstractmethod
    def search(self) -> None:
        """One round on `self.problem`, which passes the plans that it meets to `self.add`."""

    @property
    def seed(self) -> int:
        return self.options.seed + len(self.evaluated)

    @property
    def traces_front(self) -> bool:
        return self.options.whole_front and not self.rounds

    def propose(self, problem: Problem, evaluated: Collection[Plan] = ()) -> list[Plan]:
        """New plans that are predicted to meet the target, best first; or the nearest, if none does."""
        self.problem, self.evaluated = problem, evaluated
        if not self.rounds:
            self.pareto = problem.encode(Plan())[None]
            self.best = self.pareto[:0]
        self.search()
        if self.traces_front:
            self.front = tuple(map(self.decode, speed_front(self.problem, self.pareto)))
        self.rounds += 1
        shortfalls = dict(
            zip(map(self.decode, self.best), self.problem.predict(self.best).shortfall, strict=True)
        )
        plans = list(islice((plan for plan in shortfalls if plan not in evaluated), PROPOSALS))
        return [plan for plan in plans if not shortfalls[plan]] or plans[:1]

    def add(self, rows: Rows) -> None:
        self._seen += len(rows)
        rows = self.problem.canonical(rows)
        if self.traces_front:
            self.pareto = pareto_set(self.problem, distinct(np.vstack([self.pareto, rows])))
        candidates = distinct(np.vstack([self.best, rows]))
        prediction = self.problem.predict(candidates)
        order = np.lexsort((-prediction.objective, prediction.shortfall))
        self.best = candidates[order[: ARCHIVED + len(self.evaluated)]]
        # A refit can lower every prediction, and the curve shows the best so far.
        self._best_predicted = max(self._best_predicted, float(prediction.objective[order[0]]))
        self.progress.scalar(f"search/{self.name}_best_predicted", self._best_predicted, self._seen)

    def decode(self, row: Rows) -> Plan:
        return self.problem.decode(row)
