"""Sets of plans: without repeats, and without those that others beat on every count."""

import heapq

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.core.problem import Problem


def keys(masks: Masks) -> np.ndarray:
    """One comparable value for each plan."""
    packed = np.ascontiguousarray(np.packbits(masks, axis=-1))
    return packed.view(f"S{packed.shape[-1]}")[..., 0]


def distinct(masks: Masks) -> Masks:
    return masks[np.unique(keys(masks), return_index=True)[1]]


def unbeaten(gain: Floats, cost: Floats, groups: np.ndarray | None = None, rivals: int = 1) -> Masks:
    """Marks the entries that fewer than `rivals` of their group beat. Of equals, the first beats the rest."""
    groups = np.zeros(len(gain)) if groups is None else groups
    order = np.lexsort((-gain, cost.round(12), groups))
    marks = np.zeros(len(gain), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        best = [-np.inf] * rivals
        for index, each in zip(members.tolist(), gain[members].tolist(), strict=True):
            marks[index] = heapq.heappushpop(best, each) < each
    return marks


def speed_front(problem: Problem, masks: Masks) -> Masks:
    """The plans that no other is predicted to beat in both accuracy and speed, slowest first."""
    outcome = problem.outcome(masks)
    kept = np.flatnonzero(unbeaten(outcome.accuracy, outcome.latency_share, outcome.blind) & ~outcome.blind)
    return masks[kept[np.argsort(-outcome.latency_share[kept])]]


def champions(problem: Problem, masks: Masks) -> Masks:
    """The plans that are the best of these for some single limit."""
    masks = masks[~problem.outcome(masks).blind]
    outcome = problem.outcome(masks)
    return masks[
        unbeaten(outcome.accuracy, outcome.latency_share)
        | unbeaten(outcome.accuracy, outcome.size_share)
        | unbeaten(outcome.accuracy, outcome.removed_share, groups=outcome.removed_share)
    ]
