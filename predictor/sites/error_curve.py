"""The error-to-accuracy curve: from a sample's distance to the dense model, to its accuracy.

On a few hundred images, accuracy moves by chance more than one site moves it. Distance has far less variance,
and about adds up over sites, so that is what is predicted, and all samples together fit the curve.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats, Masks, Plan
from vitprune.core.profile import Sample

# Small errors flip only the images near a class boundary, so the loss may grow faster than the distance.
POWERS = (1.0, 1.25, 1.5, 1.75, 2.0)
# Should no drop show at all, plans must still be ranked by their distance.
MIN_MEAN_LOSS_POINTS = 0.1


@dataclass(frozen=True)
class ErrorCurve:
    dense_accuracy: float
    rate: float = 1.0
    power: float = 1.0

    def accuracy(self, distance: Floats) -> Floats:
        """The accuracy in percent, which goes on below 0."""
        return self.dense_accuracy - self.rate * np.sign(distance) * np.abs(distance) ** self.power


def distances(samples: Sequence[Sample]) -> Floats:
    """The squared error of the logits. Profiles that lack it have the divergence, or only the points lost."""
    logit_errors = np.array([sample.logit_error for sample in samples], dtype=float)
    for measured in (logit_errors**2, np.array([sample.divergence for sample in samples], dtype=float)):
        if measured.sum() > 0:
            return measured
    return dense_sample(samples).accuracy - np.array([sample.accuracy for sample in samples], dtype=float)


def fit_error_curve(samples: Sequence[Sample]) -> ErrorCurve:
    dense_accuracy, distance = dense_sample(samples).accuracy, distances(samples)
    lost = dense_accuracy - np.array([sample.accuracy for sample in samples])
    if np.array_equal(distance, lost):
        return ErrorCurve(dense_accuracy)
    if distance[intact := ~are_collapsed(samples)].any():
        distance, lost = distance[intact], lost[intact]
    total = max(lost.sum(), MIN_MEAN_LOSS_POINTS * len(lost))
    fits = [ErrorCurve(dense_accuracy, total / (distance**power).sum(), power) for power in POWERS]
    return min(fits, key=lambda fit: np.square(dense_accuracy - lost - fit.accuracy(distance)).sum())


def smoothed_accuracy(samples: Sequence[Sample]) -> Floats:
    return fit_error_curve(samples).accuracy(distances(samples))


def are_collapsed(samples: Sequence[Sample]) -> Masks:
    """The samples with half of the accuracy gone, on which further error hardly shows."""
    return np.array([sample.accuracy for sample in samples]) < dense_sample(samples).accuracy / 2


def dense_sample(samples: Sequence[Sample]) -> Sample:
    for sample in samples:
        if sample.plan == Plan():
            return sample
    raise InputError("The profile has no sample of the dense model (the empty plan). Make the profile again.")
