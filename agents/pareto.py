"""Sets of plans without repeats, and Pareto fronts."""

import heapq

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.predictor.base import Rows
from vitprune.predictor.sites.problem import SiteProblem


def distinct(rows: Rows) -> Rows:
    # Sorting one key for each row is far quicker than `np.unique` along an axis.
    keys = np.ascontiguousarray(rows, np.uint8).view(f"S{rows.shape[-1]}")[:, 0]
    return rows[np.unique(keys, return_index=True)[1]]


def non_dominated(gain: Floats, cost: Floats, groups: np.ndarray | None = None, rivals: int = 1) -> Masks:
    """A mask of the entries that fewer than `rivals` of their group dominate. Of equals, the first wins."""
    groups = np.zeros(len(gain)) if groups is None else groups
    order = np.lexsort((-gain, cost.round(12), groups))
    marks = np.zeros(len(gain), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        best = [-np.inf] * rivals
        for index, each in zip(members.tolist(), gain[members].tolist(), strict=True):
            marks[index] = heapq.heappushpop(best, each) < each
    return marks


def speed_front(problem: SiteProblem, masks: Masks) -> Masks:
    """The plans that no other is predicted to beat in both accuracy and speed, slowest first."""
    outcome = problem.outcome(masks)
    kept = np.flatnonzero(
        non_dominated(outcome.accuracy, outcome.latency_share, outcome.lacks_attention)
        & ~outcome.lacks_attention
    )
    return masks[kept[np.argsort(-outcome.latency_share[kept])]]


def pareto_set(problem: SiteProblem, masks: Masks) -> Masks:
    """The plans that are the best of these for some single limit."""
    masks = masks[~problem.outcome(masks).lacks_attention]
    outcome = problem.outcome(masks)
    return masks[
        non_dominated(outcome.accuracy, outcome.latency_share)
        | non_dominated(outcome.accuracy, outcome.size_share)
        | non_dominated(outcome.accuracy, outcome.removed_share, groups=outcome.removed_share)
    ]
