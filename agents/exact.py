"""The predictor's true optimum, by dynamic programming. Other searchers' regret is measured against it."""

import numpy as np

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.agents.fronts import unbeaten
from vitprune.core.plan import Masks
from vitprune.core.problem import Problem
from vitprune.core.progress import Progress
from vitprune.predictor.polynomial import removed_counts


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    shortlist = Shortlist("exact", problem, options, progress)
    if options.lattice:
        shortlist.add(options.lattice.points().reshape(-1, problem.sites))
    else:
        shortlist.add(contenders(problem, options.proposals + len(options.evaluated)))
    return shortlist.proposals()


def contenders(problem: Problem, best: int = 1) -> Masks:
    """Plans among which are the `best` many for any target.

    Sites are decided from the last to the first. Two tails with the same counts, size and first few choices
    gain the same from any head, so one that is both slower and less accurate can be dropped.
    """
    masks = np.zeros((1, problem.sites), dtype=bool)
    for site in reversed(range(problem.sites)):
        masks = np.vstack([masks, masks | (np.arange(problem.sites) == site)])
        edge = masks[:, site : site + problem.predictor.reach]
        traits = np.column_stack([*removed_counts(masks), problem.costs.size_mb(masks), edge])
        groups = np.zeros(len(masks), dtype=int)
        for column in traits.T:
            values, codes = np.unique(column, return_inverse=True)
            groups = groups * len(values) + codes
        masks = masks[
            unbeaten(problem.predictor.points(masks), 1 / problem.costs.speedup(masks), groups, best)
        ]
    return masks
