"""The predictor's true optimum, by dynamic programming. Other searchers' regret is measured against it."""

import numpy as np

from vitprune.agents.base import PROPOSALS, Searcher
from vitprune.agents.pareto import non_dominated
from vitprune.core.plan import Masks
from vitprune.predictor.sites.lattice import LatticeProblem
from vitprune.predictor.sites.polynomial import removed_counts
from vitprune.predictor.sites.problem import SiteProblem


class Exact(Searcher):
    problem_type = SiteProblem

    def search(self) -> None:
        if isinstance(self.problem, LatticeProblem):
            self.add(self.problem.points().reshape(-1, self.problem.steps))
        else:
            self.add(contenders(self.problem, PROPOSALS + len(self.evaluated)))


def contenders(problem: SiteProblem, best: int = 1) -> Masks:
    """Plans among which are the `best` many for any target.

    Sites are decided from the last to the first. Two tails with the same counts, size and first few choices
    gain the same from any head, so one that is both slower and less accurate can be dropped.
    """
    masks = np.zeros((1, problem.steps), dtype=bool)
    for site in reversed(range(problem.steps)):
        masks = np.vstack([masks, masks | (np.arange(problem.steps) == site)])
        edge = masks[:, site : site + problem.predictor.reach]
        traits = np.column_stack([*removed_counts(masks), problem.costs.size_mb(masks), edge])
        groups = np.zeros(len(masks), dtype=int)
        for column in traits.T:
            values, codes = np.unique(column, return_inverse=True)
            groups = groups * len(values) + codes
        masks = masks[
            non_dominated(problem.predictor.points(masks), 1 / problem.costs.speedup(masks), groups, best)
        ]
    return masks
