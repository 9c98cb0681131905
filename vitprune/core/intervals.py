"""Confidence intervals for the two figures that a run reports."""

import math
from bisect import bisect_left

import numpy as np
from scipy import optimize, stats

from vitprune.core.plan import Floats, Masks
from vitprune.core.result import Estimate

CONFIDENCE = 0.95
MAX_IMAGES = 10**7


def speedup_interval(dense_ms: Floats, pruned_ms: Floats) -> Estimate:
    """The median of the ratios within rounds, bounded by order statistics, which outliers cannot move."""
    ratios = dense_ms / pruned_ms
    low, high = stats.quantile_test(ratios).confidence_interval(CONFIDENCE)
    return Estimate(float(np.median(ratios)), float(low), float(high))


def drop_interval(
    dense_correct: Masks | Floats, pruned_correct: Masks | Floats, confidence: float = CONFIDENCE
) -> Estimate:
    """The points lost on the same images. Real-valued scores get a t interval."""
    if dense_correct.dtype == bool:
        return paired_interval(*discordant(dense_correct, pruned_correct), len(dense_correct), confidence)
    points = 100 * np.subtract(dense_correct, pruned_correct, dtype=float)
    estimate = mean_interval(points, confidence)
    # Where most marks are equal, the few that differ show little of the variance.
    return widened(estimate, len(points), confidence) if np.mean(points == 0) > 0.5 else estimate


def discordant(dense_correct: Masks | Floats, pruned_correct: Masks | Floats) -> tuple[int, int]:
    """The numbers of images lost and gained."""
    return int(np.sum(dense_correct > pruned_correct)), int(np.sum(pruned_correct > dense_correct))


def paired_interval(lost: float, gained: float, images: float, confidence: float = CONFIDENCE) -> Estimate:
    """Tango's score interval for paired proportions. Rare losses need its continuity correction."""
    z, measured = float(stats.norm.ppf((1 + confidence) / 2)), (lost - gained) / images

    def excess(drop: float) -> float:
        linear = (2 * images - lost + gained) * drop - lost - gained
        root = math.sqrt(max(linear**2 + 8 * images * gained * drop * (1 - drop), 0))
        variance = images * ((root - linear) / (2 * images) + drop * (1 - drop))
        return abs(lost - gained - images * drop) - 0.5 - z * math.sqrt(max(variance, 0))

    low, high = (optimize.brentq(excess, measured, end) if excess(end) > 0 else end for end in (-1, 1))
    return Estimate(100 * measured, 100.0 * low, 100.0 * high)


def widened(estimate: Estimate, images: float, confidence: float = CONFIDENCE) -> Estimate:
    """The interval, with the margin for a disagreement that is too rare to show on so many images."""
    unseen, measured = paired_interval(0, 0, images, confidence).high, estimate.measured
    below, above = (math.hypot(end - measured, unseen) for end in (estimate.low, estimate.high))
    return Estimate(measured, measured - below, measured + above)


def images_to_tell(
    drop: Estimate, limit: float, images: int, counts: tuple[int, int] | None = None
) -> int | None:
    """About how many images like these would put the interval on one side of the limit; None if none do.

    `counts` are the images lost and gained, where marks are right or wrong.
    """

    def tells(more: int) -> bool:
        if counts:
            scaled = paired_interval(counts[0] * more / images, counts[1] * more / images, more)
            return not scaled.low <= limit < scaled.high
        end = drop.high if drop.measured <= limit else drop.low
        return abs(end - drop.measured) * math.sqrt(images / more) <= abs(limit - drop.measured)

    needed = bisect_left(range(MAX_IMAGES), True, lo=images, key=tells)
    step = 10 ** max(len(str(needed)) - 2, 0)
    return math.ceil(needed / step) * step if needed < MAX_IMAGES else None


def mean_interval(points: Floats, confidence: float = CONFIDENCE) -> Estimate:
    """The Student's t interval of the mean."""
    mean, count = float(points.mean()), len(points)
    margin = float(stats.t.ppf((1 + confidence) / 2, count - 1) * stats.sem(points)) if count > 1 else 100
    return Estimate(mean, mean - margin, mean + margin)
