"""The curve from a model's error to its accuracy.

On a few hundred images, chance moves accuracy more than one cut does. The error of the logits has far less
variance, and about adds up over cuts. So the error is what is predicted, and all samples fit one curve.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vitprune.core.plan import Floats
from vitprune.core.profile import Sample, ranked_error

# Small errors flip only the images near a class boundary, so the loss may grow faster than the error.
POWERS = np.array([1.0, 1.25, 1.5, 2.0])
# The halving errors that are tried, as multiples of the greatest error that was measured.
HALVING_SHARES = np.geomspace(1e-3, 100, 200)


@dataclass(frozen=True)
class ErrorCurve:
    """A curve on which the accuracy is halved at the squared error `halving`, and then nears 0."""

    dense_accuracy: float
    halving: float = 1.0
    power: float = 1.0

    def accuracy(self, squared_error: Floats) -> Floats:
        return self.dense_accuracy - _lost(self.dense_accuracy, (squared_error / self.halving) ** self.power)


def squared_errors(samples: Sequence[Sample], dense_accuracy: float) -> Floats:
    """Returns each sample's squared `ranked_error`. Without logit errors, it comes from the divergence."""
    accuracy = np.array([each.accuracy for each in samples], dtype=float)
    collapse = np.array([ranked_error(1, each, dense_accuracy) for each in accuracy])
    logit_errors = np.array([each.logit_error for each in samples], dtype=float)
    for measured in (logit_errors**2, np.array([each.divergence for each in samples], dtype=float)):
        if measured.sum() > 0:
            return measured * collapse**2
    # A table of accuracies alone gives the errors that the default curve turns back into them.
    return np.maximum(dense_accuracy - accuracy, 0) / np.maximum(accuracy, 1)


def fit_error_curve(samples: Sequence[Sample], dense_accuracy: float) -> ErrorCurve:
    """Returns the curve of least squares through the samples."""
    errors = squared_errors(samples, dense_accuracy)
    if not errors.any():
        return ErrorCurve(dense_accuracy)
    halvings = errors.max() * HALVING_SHARES
    lost = _lost(dense_accuracy, (errors / halvings[:, None, None]) ** POWERS[:, None])
    misfit = np.square(dense_accuracy - lost - [each.accuracy for each in samples]).sum(axis=-1)
    halving, power = np.unravel_index(misfit.argmin(), misfit.shape)
    return ErrorCurve(dense_accuracy, float(halvings[halving]), float(POWERS[power]))


def smoothed_accuracy(samples: Sequence[Sample], dense_accuracy: float) -> Floats:
    """Returns the accuracy that each sample's error implies, which is steadier than its measured one."""
    return fit_error_curve(samples, dense_accuracy).accuracy(squared_errors(samples, dense_accuracy))


def _lost(dense_accuracy: float, odds: Floats) -> Floats:
    # A regression's score can lie below 0, and must still fall.
    return max(abs(dense_accuracy), 1) * odds / (1 + odds)
