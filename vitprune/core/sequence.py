"""`--max-drop` alone: the speed-ups to try, and the test that each step's model must pass.

The order is fixed beforehand, and the first failure ends it. So a model that truly loses more than the limit
is delivered only if the first such model passes, and the risk needs no correction for the number of steps.
"""

import math

import numpy as np

from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Floats, Masks

# The chance, at most, that a model passes on the selection images though it truly loses more than the limit.
RISK = 0.1
# Over the fastest model that needs no pruning.
STEP_SPEEDUPS = (1.2, 1.5, 1.9, 2.5, 4, 8)
EXPECTED_STEPS = 4


def step_speedups(least: float, greatest: float) -> list[float]:
    speedups = [least * each for each in STEP_SPEEDUPS if least * each < greatest]
    return speedups or [math.sqrt(least * greatest)]


def worst_case_drop(dense_correct: Masks | Floats, pruned_correct: Masks | Floats) -> float:
    return drop_interval(dense_correct, pruned_correct, confidence=1 - 2 * RISK).high


def too_few_images(max_drop: float, dense_correct: Masks | Floats) -> str | None:
    """The reason why not even the dense model would pass, if that is so."""
    if worst_case_drop(dense_correct, dense_correct) <= max_drop:
        return None
    # With no disagreement at all, the bound falls in step with the number of images.
    all_correct = np.ones(998, dtype=bool)
    needed = math.ceil(1000 * worst_case_drop(all_correct, all_correct) / max_drop) if max_drop else math.inf
    advice = (
        f"Give well over {needed}, or allow more." if max_drop else "No number of images can; allow more."
    )
    return (
        f"{len(dense_correct)} selection images are too few to tell a loss of {max_drop:g} points. {advice}"
    )
