"""What a searcher of widths and precisions works with."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

import numpy as np

from vitprune.agents.base import SearchOptions
from vitprune.core.plan import Importance, Plan
from vitprune.core.progress import Progress
from vitprune.predictor.joint.problem import JointProblem
from vitprune.predictor.joint.space import REMOVED, Choices, Space, action

KEPT_PLANS = 256


class Desk:
    """The problem as it now stands, and the best plans that a searcher has come across.

    A searcher that picks the channels by a measure of its own names it in `importance`.
    """

    def __init__(self, name: str, problem: JointProblem, options: SearchOptions, progress: Progress) -> None:
        self.name, self.problem, self.options, self.progress = name, problem, options, progress
        self.importance: Importance = problem.space.profile.importance
        self._best, self._seen = np.empty((0, len(problem.space)), dtype=int), 0

    def add(self, choices: Choices) -> None:
        self._seen += len(choices)
        candidates = np.unique(np.vstack([self._best, choices]), axis=0)
        outcome = self.problem.outcome(candidates)
        order = np.lexsort((-outcome.value, outcome.shortfall))
        self._best = candidates[order[:KEPT_PLANS]]
        self.progress.scalar(f"search/{self.name}_best_predicted", outcome.objective[order[0]], self._seen)

    def best(self, evaluated: Collection[Plan] = ()) -> Plan | None:
        plans = (replace(self.problem.space.plan(each), importance=self.importance) for each in self._best)
        return next((plan for plan in plans if plan not in evaluated), None)


# It pauses after each round of search. The desk's problem may then be refitted before it goes on.
Searcher = Callable[[Desk], Iterator[None]]


def widths_alone(problem: JointProblem) -> JointProblem:
    """For a method that only prunes. It gets plain int8 where that helps, as an engineer would add it."""
    forms = (replace(problem, space=problem.space.restricted(["width"], pinned)) for pinned in (None, "int8"))
    return max(forms, key=lambda form: float(form.outcome(uniform_plans(form.space)).objective.max()))


def uniform_plans(space: Space) -> Choices:
    """The same share of every group."""
    return space.meaning[:, action(np.arange(REMOVED), 0)].T


def bits_alone(problem: JointProblem) -> JointProblem:
    return replace(problem, space=problem.space.restricted(["bits"]))
