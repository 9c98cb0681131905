"""Greedy search: the site that loses the fewest points for what it saves goes next."""

import numpy as np

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.core.plan import Floats, Masks
from vitprune.core.problem import Problem
from vitprune.core.progress import Progress


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    """Every plan that it looks at on the way is a candidate, and so the last step need not overshoot."""
    shortlist = Shortlist("greedy", problem, options, progress)
    problem, mask = shortlist.problem, np.zeros(problem.sites, dtype=bool)
    shortlist.add(mask[None])
    while not mask.all():
        steps = mask | np.eye(problem.sites, dtype=bool)[~mask]
        shortlist.add(steps)
        after = problem.outcome(steps)
        lost = after.drop_points - problem.outcome(mask).drop_points
        saved = np.maximum(_cost(problem, mask) - _cost(problem, steps), 1e-9)
        mask = steps[np.lexsort((lost / saved, after.blind))[0]]
    return shortlist.proposals()


def _cost(problem: Problem, masks: Masks) -> Floats:
    """What the target wants less of."""
    outcome, target = problem.outcome(masks), problem.target
    if target.speedup is None and target.max_size_mb is not None:
        return outcome.size_share
    if target.speedup is None and target.budget is not None:
        return 1 - outcome.removed_share
    return outcome.latency_share
