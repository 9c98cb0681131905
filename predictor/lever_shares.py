"""Each lever's share of the time that a plan saves."""

from itertools import combinations, permutations

import numpy as np

from vitprune.core.plan import Plan
from vitprune.core.result import LeverShares
from vitprune.predictor.latency import LatencyModel


def lever_shares(model: LatencyModel, plan: Plan) -> LeverShares:
    """Returns the Shapley values of the time saved, since the levers interact.

    Bits count as applied first.
    """
    depth, tokens, resolution, dead_tokens = levers = range(4)
    dense = model.speedup(Plan(), drops_dead_tokens=False)

    def latency_share(used: tuple[int, ...]) -> float:
        part = Plan(
            *((plan.attention, plan.gelu) if depth in used else ((), ())),
            image_size=plan.image_size if resolution in used else None,
            merge=plan.merge if tokens in used else None,
            merge_kind=plan.merge_kind,
            linear_precision=plan.linear_precision,
        )
        # A profile may know the dense size only by extrapolation, which this brings back to scale.
        return (1 if part.image_size else dense) / model.speedup(part, dead_tokens in used)

    shares = {used: latency_share(used) for size in range(5) for used in combinations(levers, size)}
    saved = np.zeros(len(levers))
    for order in permutations(levers):
        saved[list(order)] -= np.diff([shares[tuple(sorted(order[:count]))] for count in range(5)]) / 24
    saved = np.append(saved, 1 - shares[()] if plan.linear_precision else 0)
    return LeverShares(*(saved / (saved.sum() or 1)).tolist())
