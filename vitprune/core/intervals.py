"""Confidence intervals for the two figures that a run reports."""

import numpy as np
from scipy import stats

from vitprune.core.plan import Floats, Masks
from vitprune.core.result import Estimate

CONFIDENCE = 0.95


def speedup_interval(dense_ms: Floats, pruned_ms: Floats) -> Estimate:
    """The median of the ratios within rounds, bounded by order statistics, which outliers cannot move."""
    ratios = dense_ms / pruned_ms
    low, high = stats.quantile_test(ratios).confidence_interval(CONFIDENCE)
    return Estimate(float(np.median(ratios)), float(low), float(high))


def drop_interval(
    dense_correct: Masks | Floats, pruned_correct: Masks | Floats, confidence: float = CONFIDENCE
) -> Estimate:
    """The points lost on the same images, with Agresti and Min's interval for paired proportions.

    Marks that are shares, as against right or wrong, get Student's.
    """
    if dense_correct.dtype != bool:
        return mean_interval(100 * np.subtract(dense_correct, pruned_correct, dtype=float), confidence)
    lost = np.count_nonzero(dense_correct > pruned_correct)
    gained = np.count_nonzero(pruned_correct > dense_correct)
    # Half an image joins each of the four cells, so that no disagreement seen is not taken for none possible.
    images = len(dense_correct) + 2
    centre = (lost - gained) / images
    margin = stats.norm.ppf((1 + confidence) / 2) * np.sqrt(lost + gained + 1 - images * centre**2) / images
    low, high = np.clip([centre - margin, centre + margin], -1, 1)
    return Estimate(float(100 * (lost - gained) / len(dense_correct)), float(100 * low), float(100 * high))


def mean_interval(points: Floats, confidence: float = CONFIDENCE) -> Estimate:
    """Student's."""
    mean, count = float(points.mean()), len(points)
    margin = float(stats.t.ppf((1 + confidence) / 2, count - 1) * stats.sem(points)) if count > 1 else 100
    return Estimate(mean, mean - margin, mean + margin)
