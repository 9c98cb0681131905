"""`--max-drop` alone: a bisection for the fastest model that stays within the limit."""

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Floats, Masks
from vitprune.core.progress import Progress
from vitprune.core.target import Target
from vitprune.pruning.metrics import Score
from vitprune.pruning.trainer import TrainOptions

ATTEMPTS = 4
# The chance, at most, that a model which passes on the selection images truly loses more than the limit.
RISK = 0.1
# A Bonferroni correction, since any set of weights that is compared could pass by chance.
MODELS_COMPARED = ATTEMPTS * (TrainOptions.validations + 1)

T = TypeVar("T")


def fastest_within(
    max_drop: float,
    dense_correct: Masks | Floats,
    greatest_speedup: float,
    attempt: Callable[[float, int], tuple[T, Masks | Floats]],
    progress: Progress,
    least_speedup: float = 1.0,
) -> T | None:
    """The fastest model that passes, or None.

    `attempt` takes a speed-up and the number of attempts left. It returns a recovered model, and which
    of the selection images that model gets right.
    """
    if worst_case_drop(dense_correct, dense_correct) > max_drop:
        progress.note(_too_few(max_drop, len(dense_correct)))
        return None
    best, passed_share, failed_share = None, 1 / least_speedup, 1 / greatest_speedup
    for left in range(ATTEMPTS, 0, -1):
        share = (passed_share + failed_share) / 2
        model, correct = attempt(1 / share, left)
        bound = worst_case_drop(dense_correct, correct)
        if bound <= max_drop:
            best, passed_share = model, share
        else:
            failed_share = share
        progress.note(
            f"Aiming at {1 / share:.2f}x lost {drop_interval(dense_correct, correct).measured:.1f} points, "
            f"measured on {len(correct)} selection images, and {bound:.1f} with the margin for chance: "
            f"{'within' if bound <= max_drop else 'over'} the limit."
        )
    return best


def is_worth_keeping(target: Target, dense: Score, pruned: Score) -> bool:
    """Whether an interrupted run may save this model. Under `--max-drop` alone, it must keep the limit."""
    if target.max_drop is None or not target.wants_fastest:
        return True
    return worst_case_drop(dense.correct, pruned.correct) <= target.max_drop


def worst_case_drop(dense_correct: Masks | Floats, pruned_correct: Masks | Floats) -> float:
    return drop_interval(dense_correct, pruned_correct, confidence=1 - 2 * RISK / MODELS_COMPARED).high


def _too_few(max_drop: float, images: int) -> str:
    # With no disagreement at all, the bound falls in step with the number of images.
    all_correct = np.ones(998, dtype=bool)
    needed = math.ceil(1000 * worst_case_drop(all_correct, all_correct) / max_drop) if max_drop else math.inf
    advice = (
        f"Give well over {needed}, or allow more." if max_drop else "No number of images can; allow more."
    )
    return f"{images} selection images are too few to tell a loss of {max_drop:g} points. {advice}"
