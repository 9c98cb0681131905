"""Measures of a classifier that are no mean over its images, such as F1."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from sklearn.metrics import f1_score
from torch import Tensor

from vitprune.core.errors import InputError, first_line
from vitprune.core.intervals import CONFIDENCE, drop_interval
from vitprune.core.result import Estimate
from vitprune.pruning.score import Reference, Score

# From the labels and the probabilities of all classes to a number from 0 to 1. Greater is better.
Metric = Callable[[np.ndarray, np.ndarray], float]
RESAMPLES = 400


def f1(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Of class 1 where there are two, and else the mean over the classes."""
    average = "binary" if probabilities.shape[1] == 2 else "macro"
    return float(f1_score(labels, probabilities.argmax(axis=1), average=average, zero_division=0.0))


def score(reference: Reference, logits: Tensor, metric: Metric | None) -> Score:
    """Under a metric, `correct` has its one value."""
    plain = reference.score(logits)
    if metric is None:
        return plain
    return replace(
        plain, correct=np.array([_apply(metric, reference.answers.numpy(), _probabilities(logits))])
    )


def points_lost(reference: Reference, logits: Tensor, metric: Metric | None) -> Estimate:
    """A metric's interval is a paired bootstrap within each class, so that a rare one is never left out."""
    if metric is None:
        return drop_interval(reference.score(reference.dense_logits).correct, reference.score(logits).correct)
    labels, dense, other = (
        reference.answers.numpy(),
        _probabilities(reference.dense_logits),
        _probabilities(logits),
    )

    def lost(rows: np.ndarray) -> float:
        return 100 * (_apply(metric, labels[rows], dense[rows]) - _apply(metric, labels[rows], other[rows]))

    rng, classes = np.random.default_rng(0), [np.flatnonzero(labels == each) for each in np.unique(labels)]
    draws = [
        lost(np.concatenate([rng.choice(rows, len(rows)) for rows in classes])) for _ in range(RESAMPLES)
    ]
    low, high = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
    return Estimate(lost(np.arange(len(labels))), low, high)


def _probabilities(logits: Tensor) -> np.ndarray:
    return logits.nan_to_num().softmax(dim=1).cpu().numpy()


def _apply(metric: Metric, labels: np.ndarray, probabilities: np.ndarray) -> float:
    advice = "It is given the labels and each class's probability, and must return a number from 0 to 1."
    try:
        value = float(metric(labels, probabilities))
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(f"metric fails: {first_line(error)}. {advice}") from error
    # A sum of shares, such as the average precision, can pass 1 by a rounding.
    if not 0 <= round(value, 9) <= 1:
        raise InputError(f"metric returns {value}. {advice}")
    return value
