"""Sets of plans without repeats, and Pareto fronts."""

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Rows


def distinct(rows: Rows) -> Rows:
    # Sorting one key for each row is far quicker than `np.unique` along an axis.
    keys = np.ascontiguousarray(rows, np.uint8).view(f"S{rows.shape[-1]}")[:, 0]
    return rows[np.unique(keys, return_index=True)[1]]


def non_dominated(gain: Floats, cost: Floats) -> Masks:
    """Returns a mask of the entries that have more gain than every one of no more cost before them."""
    order = np.lexsort((-gain, cost.round(12)))
    marks = np.zeros(len(gain), dtype=bool)
    marks[order] = gain[order] > np.maximum.accumulate(np.concatenate([[-np.inf], gain[order]]))[:-1]
    return marks


def speed_front(problem: Problem, rows: Rows) -> Rows:
    """Returns the plans that no other is predicted to beat in both accuracy and speed, slowest first."""
    rows = rows[~problem.outcome(rows).lacks_attention]
    outcome = problem.outcome(rows)
    kept = np.flatnonzero(non_dominated(outcome.accuracy, outcome.latency_share))
    return rows[kept[np.argsort(-outcome.latency_share[kept])]]


def pareto_set(problem: Problem, rows: Rows) -> Rows:
    """Returns the plans that are the best of these for some single limit."""
    rows = rows[~problem.outcome(rows).lacks_attention]
    outcome = problem.outcome(rows)
    marks = non_dominated(outcome.accuracy, outcome.latency_share) | non_dominated(
        outcome.accuracy, outcome.size_share
    )
    best_first = np.argsort(-outcome.accuracy, kind="stable")
    marks[best_first[np.unique(outcome.removed_share[best_first], return_index=True)[1]]] = True
    return rows[marks]
