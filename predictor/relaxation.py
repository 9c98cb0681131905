"""The Lagrangian relaxation of a `Problem`: the plan of least error plus a multiple of its cost."""

import numpy as np

from vitprune.core.plan import PRECISIONS, Floats
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import INT8, Rows

# Rising multipliers, in units of the smallest plan's error over the dense model's cost.
MULTIPLIERS = np.geomspace(1e-4, 30, 48)


def relaxed_optima(problem: Problem) -> tuple[Floats, Rows]:
    """The multipliers, and a plan for each, by continuation from the last one: the smallest plan."""
    smallest, dense = problem.outcome(problem.smallest), problem.outcome(problem.units.dense)
    multipliers = MULTIPLIERS * (smallest.squared_error / problem.cost(dense) + 1e-12)
    plans = [problem.smallest]
    for multiplier in multipliers[-2::-1]:
        plans.append(_descent_step(problem, plans[-1], multiplier))
    return multipliers, np.array(plans[::-1])


def _descent_step(problem: Problem, plan: Rows, multiplier: float) -> Rows:
    """Layers are coupled, so only as many take their own best action as gain together."""

    def lagrangian(plans: Rows) -> Floats:
        outcome = problem.outcome(plans)
        # A removed layer's precisions tie, and in float32 it would come back too late.
        tie_break = 1 + 1e-9 * (plans % len(PRECISIONS) != INT8).sum(axis=-1)
        return tie_break * (outcome.squared_error + multiplier * problem.cost(outcome)) + np.where(
            outcome.lacks_attention, np.inf, 0
        )

    neighbours = problem.units.neighbours(plan)
    neighbours = neighbours[lagrangian(neighbours).argsort()]
    rows, layers = np.nonzero(neighbours != plan)
    steps = [plan]
    for first in np.sort(np.unique(layers, return_index=True)[1]):
        steps.append(np.where(np.arange(len(plan)) == layers[first], neighbours[rows[first]], steps[-1]))
    return steps[lagrangian(np.array(steps)).argmin()]
