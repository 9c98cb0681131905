"""The interface of a searcher, and its archive of plans."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from vitprune.core.config import ENVIRONMENTS, Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.policy import Policy
from vitprune.core.progress import SILENT, Progress
from vitprune.predictor.pareto import distinct, pareto_set, speed_front
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Rows

# The plans that a round proposes, and those that the archive keeps for later rounds.
PROPOSALS, ARCHIVED = 12, 128
# The curve of the return at the problem's target. A searcher that learns nothing has a level line.
EVAL_TAG = "eval/predicted_return"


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
        draws_curve: Whether the first round reports the curve `EVAL_TAG`, which takes PPO time of its own.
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
    """A search method. A subclass writes `search`, which passes the plans that it meets to `add`.

    Each round works on a newly fitted `self.problem`, whose `predict` gives the accuracy and the speed-up of
    any rows. A row has one of `problem.options(step)` for each of `problem.steps`. Draw from `self.seed`.

    Attributes:
        environments: The IDs of the environments that it can search.
        screens: Whether its proposals are screened on few images, so that only the best is evaluated.
        incumbent: The best plan that the search loop has measured.
        policy: The policy that it trained in the first round, if any.
        front: The first round's best plans at every speed-up, slowest first.
    """

    environments: ClassVar[tuple[str, ...]] = ENVIRONMENTS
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
        """Searches `self.problem` for one round."""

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
            self.pareto = problem.units.dense[None]
            self.best = self.pareto[:0]
        self.search()
        if not len(self.best):
            raise InputError(
                f"The searcher {self.name} found no plan. Its search must pass rows to self.add."
            )
        if self.options.draws_curve and not self.rounds:
            self.draw_curve(float(problem.predict(self.best[0]).objective))
        if self.traces_front:
            self.front = tuple(map(self.decode, speed_front(self.problem, self.pareto)))
        self.rounds += 1
        shortfalls = dict(
            zip(map(self.decode, self.best), self.problem.predict(self.best).shortfall, strict=True)
        )
        plans = list(islice((plan for plan in shortfalls if plan not in evaluated), PROPOSALS))
        return [plan for plan in plans if not shortfalls[plan]] or plans[:1]

    def add(self, rows: Rows) -> None:
        """Puts rows into the archive, of which the search loop evaluates the best predicted."""
        rows, units = np.atleast_2d(rows), self.problem.units
        if rows.shape[1:] != (len(units),) or not np.isin(rows, range(units.action_count)).all():
            raise InputError(
                f"The searcher {self.name} must add rows of {len(units)} whole numbers, from 0 to "
                f"{units.action_count - 1}. These have the shape {rows.shape}."
            )
        self._seen += len(rows)
        rows = self.problem.canonical(units.legal(rows))
        if self.traces_front:
            self.pareto = pareto_set(self.problem, distinct(np.vstack([self.pareto, rows])))
        candidates = distinct(np.vstack([self.best, rows]))
        prediction = self.problem.predict(candidates)
        order = np.lexsort((-prediction.objective, prediction.shortfall))
        self.best = candidates[order[: ARCHIVED + len(self.evaluated)]]
        # A refit can lower every prediction, and the curve shows the best so far.
        self._best_predicted = max(self._best_predicted, float(prediction.objective[order[0]]))
        self.progress.scalar("search/best_predicted", self._best_predicted, self._seen)

    def draw_curve(self, best_return: float) -> None:
        """Draws the first round's best return as a line, for as long as an agent trains."""
        for step in (0, self.options.timesteps):
            self.progress.scalar(EVAL_TAG, best_return, step)

    def decode(self, row: Rows) -> Plan:
        return self.problem.decode(row)
