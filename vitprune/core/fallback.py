"""The choices of `--fallback`: which images the small model passes on, and how small it should be."""

from collections.abc import Sequence

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.core.result import Step
from vitprune.core.sequence import DROP_ELASTICITY, LEAST_GAIN, MAX_GAIN, best_step, worst_case_drop

# An image is passed on if its margin is below the threshold. A margin is at most 1, so the first passes all.
THRESHOLDS = (2.0, *np.linspace(1, 0, 201).round(3).tolist())
# About this share of the images is passed on, for each point that the small model loses beyond the limit.
SHARE_PER_POINT = 0.03


def loosest_threshold(
    margins: Floats, small: Masks | Floats, large: Masks | Floats, dense: Masks | Floats, max_drop: float
) -> float | None:
    """Returns the least threshold at which the pair keeps the limit, or None if the large model alone fails.

    The other arguments say where each model is right. The thresholds are tested in a fixed order, and the
    first failure ends that, so the risk is that of one test: Learn then Test, by Angelopoulos et al.
    """
    kept = None
    for threshold in THRESHOLDS:
        if worst_case_drop(dense, np.where(margins < threshold, large, small)) > max_drop:
            break
        kept = threshold
    return kept


def affordable_points(speedup: float, free: float) -> float:
    """Returns the points beyond the limit that a small model of this speed-up should lose at most.

    The time in the large model grows as a power of the speed-up, so the sum of both times is least where
    that time is the small model's over the power. `free` is the large model's speed-up.
    """
    return free / (DROP_ELASTICITY * speedup * SHARE_PER_POINT)


def next_pair_speedup(steps: Sequence[Step], free: float) -> float | None:
    """Returns the small model's speed-up at which the pair should be fastest, unless a step has had it."""
    if not (best := best_step(steps)):
        return None if steps else MAX_GAIN * free
    balance = free / (DROP_ELASTICITY * best.speedup * max(best.passed_share or 0, 1e-9))
    goal = best.speedup * float(np.clip(balance ** (1 / (DROP_ELASTICITY + 1)), 1 / MAX_GAIN, MAX_GAIN))
    is_new = all(max(goal / each.speedup, each.speedup / goal) > LEAST_GAIN**2 for each in steps)
    return goal if is_new else None
