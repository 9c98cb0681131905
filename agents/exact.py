"""The predictor's true optimum, by dynamic programming. Other searchers' regret is measured against it."""

import numpy as np

from vitprune.agents.base import PROPOSALS, Searcher
from vitprune.core.config import DEPTH_ENV
from vitprune.core.plan import Floats, Masks
from vitprune.predictor.lattice import lattice_points
from vitprune.predictor.polynomial import removed_counts
from vitprune.predictor.problem import Problem


class Exact(Searcher):
    environments = (DEPTH_ENV,)

    def search(self) -> None:
        if self.problem.ranking is None:
            self.add(contenders(self.problem, PROPOSALS + len(self.evaluated)))
        else:
            self.add(lattice_points(self.problem))


def contenders(problem: Problem, best: int = 1) -> Masks:
    """Returns plans among which are the `best` many for any target.

    Sites are decided from the last to the first. What the earlier sites add to a tail's error is linear in
    two sums, one over the attention layers that they remove and one over the GELUs. So a tail can be dropped
    if another with the same counts is no slower, no larger, and no worse at the four extremes of those sums.
    """
    sites, masks = np.arange(problem.steps), np.zeros((1, problem.steps), dtype=bool)
    for site in sites[::-1]:
        masks = np.vstack([masks, masks | (sites == site)])
        heads = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], dtype=bool)[:, sites % 2] & (sites < site)
        errors = problem.accuracy_model.squared_error(problem.units.shapes(masks | heads[:, None]))
        outcome = problem.outcome(masks)
        costs = np.column_stack([*errors, outcome.latency_share.round(12), outcome.size_share.round(12)])
        counts = np.ravel_multi_index(removed_counts(masks), (problem.steps, problem.steps))
        groups = (np.flatnonzero(counts == each) for each in np.unique(counts))
        masks = masks[np.concatenate([own[_dominators(costs[own]) < best] for own in groups])]
    return masks


def _dominators(costs: Floats) -> np.ndarray:
    """Counts for each row the others that cost no more in any column. Of equal rows, the first counts."""
    no_worse = np.ones((len(costs), len(costs)), dtype=bool)
    for column in costs.T:
        no_worse &= column[:, None] >= column
    return (no_worse & ~np.triu(no_worse.T)).sum(axis=1)
