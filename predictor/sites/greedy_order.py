"""The order in which greedy search removes sites: next is the one that loses least for what it saves."""

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.predictor.sites.problem import SiteProblem


def greedy_prefixes(problem: SiteProblem) -> Masks:
    """Row k has the first k sites, for k from 0 to all."""
    masks = [np.zeros(problem.steps, dtype=bool)]
    while not (mask := masks[-1]).all():
        steps = one_more(mask)
        after = problem.outcome(steps)
        lost = after.drop_points - problem.outcome(mask).drop_points
        saved = np.maximum(_cost(problem, mask) - _cost(problem, steps), 1e-9)
        masks.append(steps[np.lexsort((lost / saved, after.lacks_attention))[0]])
    return np.array(masks)


def one_more(mask: Masks) -> Masks:
    return mask | np.eye(len(mask), dtype=bool)[~mask]


def _cost(problem: SiteProblem, masks: Masks) -> Floats:
    """The quantity that the target limits."""
    outcome, target = problem.outcome(masks), problem.target
    if target.speedup is None and target.max_size_mb is not None:
        return outcome.size_share
    if target.speedup is None and target.budget is not None:
        return 1 - outcome.removed_share
    return outcome.latency_share
