"""The test that each step's model must pass, and the speed-up that the next step aims at."""

import math
from collections.abc import Sequence

import numpy as np

from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Floats, Masks
from vitprune.core.result import Step

# The greatest chance that a model passes on the selection images though it truly breaks the limit.
RISK = 0.1
# The least and the greatest factor by which a step is bolder than the fastest that kept the limit.
MIN_GAIN, MAX_GAIN = 1.15, 1.6
# The points lost grow about as this power of the speed-up.
DROP_ELASTICITY = 3
# A step is not worth its time for less than this factor.
LEAST_GAIN = 1.05


def next_speedup(steps: Sequence[Step], free: float, max_drop: float, least_bound: float) -> float | None:
    """Returns the speed-up to try next, or None once the steps have closed in on the limit.

    Args:
        free: The speed-up that needs no cut.
        least_bound: The bound of a model that loses nothing.
    """
    passed = [each for each in steps if each.passes and each.speedup > free]
    fastest = max(passed, key=lambda each: (each.speedup, -each.bound_points), default=None)
    kept = fastest.speedup if fastest else free
    if broken := [each.speedup for each in steps if not each.passes and each.speedup > kept]:
        goal = math.sqrt(kept * min(broken))
        return goal if goal >= LEAST_GAIN * kept else None
    used = max(fastest.bound_points - least_bound if fastest else 0, 1e-9)
    room = max(max_drop - least_bound, 0) / used
    return kept * min(max(room ** (1 / DROP_ELASTICITY), MIN_GAIN), MAX_GAIN)


def best_step(steps: Sequence[Step]) -> Step | None:
    """Returns the step to deliver: one that meets every limit, or else the fastest that keeps the accuracy.

    Of equals it is the last, which was finetuned the longest.
    """
    passed = (each for each in steps if each.passes)
    return max(
        passed,
        key=lambda each: (math.inf if each.is_on_target else each.delivered_speedup, each.number),
        default=None,
    )


def worst_case_drop(dense_correct: Masks | Floats, pruned_correct: Masks | Floats) -> float:
    return drop_interval(dense_correct, pruned_correct, confidence=1 - 2 * RISK).high


def images_to_confirm(max_drop: float) -> int:
    """Returns the fewest images on which a model that changes no answer keeps a limit above 0."""
    # With no disagreement at all, the bound falls in step with the number of images.
    all_correct = np.ones(998, dtype=bool)
    return math.ceil(1000 * worst_case_drop(all_correct, all_correct) / max_drop)


def too_few_images(max_drop: float, dense_correct: Masks | Floats) -> str | None:
    """Returns the reason why not even the dense model would pass, if that is so."""
    if worst_case_drop(dense_correct, dense_correct) <= max_drop:
        return None
    advice = (
        f"Give well over {images_to_confirm(max_drop)}, or allow more."
        if max_drop
        else "No number of images can; allow more."
    )
    return f"{len(dense_correct)} validation images are too few to confirm --max-drop {max_drop:g}. {advice}"
