"""Greedy search: the change that loses the least for what it saves comes next."""

from collections.abc import Iterator

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.core.plan import Masks, Plan
from vitprune.predictor.base import Problem
from vitprune.predictor.layers.actions import Choices
from vitprune.predictor.layers.problem import LayerProblem
from vitprune.predictor.sites.greedy_order import greedy_prefixes, one_more
from vitprune.predictor.sites.problem import SiteProblem


class Greedy(Searcher):
    def search(self) -> None:
        problem = self.problem
        for rows in _site_steps(problem) if isinstance(problem, SiteProblem) else _layer_optima(problem):
            self.add(rows)


def greedy_plan(problem: Problem) -> Plan:
    return Greedy("greedy").propose(problem)[0]


def _site_steps(problem: SiteProblem) -> Iterator[Masks]:
    """Every plan on the way is a candidate, so that the last step need not overshoot."""
    prefixes = greedy_prefixes(problem)
    yield prefixes[:1]
    yield from map(one_more, prefixes[:-1])


def _layer_optima(problem: LayerProblem) -> Iterator[Choices]:
    """From each precision: steps until the target is met, and then any that gain. Yields their neighbours."""
    for choices in problem.actions.at_each_precision:
        while True:
            steps, now = problem.actions.neighbours(choices), problem.outcome(choices)
            after = problem.outcome(steps)
            saved = now.shortfall - after.shortfall
            if now.shortfall > 0:
                # Never ranked by a ratio below 0, which would favour the step that saves the least.
                error = np.maximum(after.squared_error - now.squared_error, 0) + 1e-12
                gain = np.where(saved > 1e-12, saved / error, 0)
            else:
                gain = np.where(after.shortfall == 0, after.value - now.value - 1e-12, 0)
            if gain.max() <= 0:
                break
            choices = steps[gain.argmax()]
        yield steps
