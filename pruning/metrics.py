"""Metrics of a model's outputs, against the labels and against the dense model.

Outputs are logits, or a backbone's features, shaped (images, tokens, channels).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.metrics import f1_score
from torch import Tensor
from torch.nn import functional

from vitprune.core.errors import InputError, first_line
from vitprune.core.intervals import CONFIDENCE
from vitprune.core.plan import Floats, Masks
from vitprune.core.result import Estimate

# From the labels and the probabilities of all classes to a number from 0 to 1. Greater is better.
Metric = Callable[[np.ndarray, np.ndarray], float]
RESAMPLES = 400


@dataclass(frozen=True)
class Score:
    """A model's results on each image: whether it is correct, its KL divergence in nats and its logit error.

    For features, `correct` is the mean cosine to the dense model's tokens, and the divergence 1 less that.
    Under a `Metric`, `correct` holds the metric's one value.
    """

    correct: Masks | Floats
    agreement: float
    divergences: Floats
    logit_errors: Floats
    has_labels: bool

    @property
    def divergence(self) -> float:
        return float(self.divergences.mean())

    @property
    def logit_error(self) -> float:
        return float(self.logit_errors.mean())

    @property
    def accuracy(self) -> float:
        return 100 * float(self.correct.mean())

    @property
    def rank(self) -> tuple[float, float]:
        """A sort key; greater is better. Without labels, accuracy is only a noisier form of the error."""
        return (self.accuracy if self.has_labels else 0.0, -self.logit_error)

    def as_tensors(self) -> dict[str, Tensor]:
        return {name: torch.tensor(np.asarray(value)) for name, value in vars(self).items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "Score":
        values: dict[str, Any] = {
            name: tensor.numpy() if tensor.ndim else tensor.item() for name, tensor in tensors.items()
        }
        return cls(**values)

    @classmethod
    def joined(cls, parts: Sequence["Score"]) -> "Score":
        """One score over all the parts' images."""
        correct: list[Any] = [part.correct for part in parts]
        counts = [len(part.divergences) for part in parts]
        return cls(
            np.concatenate(correct),
            float(np.average([part.agreement for part in parts], weights=counts)),
            np.concatenate([part.divergences for part in parts]),
            np.concatenate([part.logit_errors for part in parts]),
            parts[0].has_labels,
        )


@dataclass(frozen=True)
class Reference:
    """The dense model's logits on some images, and their labels. Its prediction replaces a missing label."""

    dense_logits: Tensor
    labels: Tensor
    metric: Metric | None = None

    @property
    def answers(self) -> Tensor:
        if are_features(self.dense_logits):
            return self.dense_logits
        return torch.where(self.labels < 0, self.dense_logits.argmax(dim=1), self.labels)

    def score(self, logits: Tensor) -> Score:
        if are_features(logits):
            cosines = similarities(logits.cpu(), self.dense_logits)
            alike, errors = cosines.double().numpy(), _distances(cosines)
            return Score(alike, 100 * float(alike.mean()), 1 - alike, errors, has_labels=False)
        picks = logits.cpu().argmax(dim=1)
        agreement = 100 * float((picks == self.dense_logits.argmax(dim=1)).double().mean())
        divergences = kl_divergences(logits.cpu(), self.dense_logits).clamp(min=0).double().numpy()
        errors, has_labels = logit_errors(logits.cpu(), self.dense_logits), bool((self.labels >= 0).any())
        correct = np.array([self._metric_of(logits)]) if self.metric else (picks == self.answers).numpy()
        return Score(correct, agreement, divergences, errors, has_labels)

    def metric_drop(self, logits: Tensor) -> Estimate:
        """The points of the metric lost. Its paired bootstrap is within each class, so none is left out."""

        def lost(rows: np.ndarray | slice) -> float:
            return 100 * (self._metric_of(self.dense_logits, rows) - self._metric_of(logits, rows))

        rng, labels = np.random.default_rng(0), self.answers.numpy()
        classes = [np.flatnonzero(labels == each) for each in np.unique(labels)]
        draws = [
            lost(np.concatenate([rng.choice(rows, len(rows)) for rows in classes])) for _ in range(RESAMPLES)
        ]
        low, high = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
        return Estimate(lost(slice(None)), low, high)

    def _metric_of(self, logits: Tensor, rows: np.ndarray | slice = slice(None)) -> float:
        assert self.metric
        advice = "It is given the labels and each class's probability, and must return a number from 0 to 1."
        probabilities = logits.nan_to_num().softmax(dim=1).cpu().numpy()
        try:
            value = float(self.metric(self.answers.numpy()[rows], probabilities[rows]))
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"metric fails: {first_line(error)}. {advice}") from error
        # A sum of shares, such as the average precision, can pass 1 by a rounding error.
        if not 0 <= round(value, 9) <= 1:
            raise InputError(f"metric returns {value}. {advice}")
        return value


def f1(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The F1 score of class 1 where there are two classes, and else the mean over the classes."""
    average = "binary" if probabilities.shape[1] == 2 else "macro"
    return float(f1_score(labels, probabilities.argmax(axis=1), average=average, zero_division=0.0))


def are_features(outputs: Tensor) -> bool:
    return outputs.ndim == 3


def similarities(features: Tensor, dense_features: Tensor) -> Tensor:
    return functional.cosine_similarity(features, dense_features, dim=2).clamp(max=1).mean(dim=1)


def task_loss(outputs: Tensor, answers: Tensor) -> Tensor:
    if are_features(outputs):
        return 1 - similarities(outputs, answers).mean()
    return functional.cross_entropy(outputs, answers)


def logit_errors(logits: Tensor, dense_logits: Tensor) -> Floats:
    """The root mean square, less any shift of all logits alike, which changes no prediction.

    Of features, it is that of the distance between their directions.
    """
    if are_features(logits):
        return _distances(similarities(logits, dense_logits))
    return (logits - dense_logits).std(dim=1, correction=0).double().numpy()


def _distances(cosines: Tensor) -> Floats:
    return (2 - 2 * cosines).sqrt().double().numpy()


def kl_divergences(logits: Tensor, dense_logits: Tensor) -> Tensor:
    logs, dense_logs = logits.log_softmax(dim=1), dense_logits.log_softmax(dim=1)
    return functional.kl_div(logs, dense_logs, reduction="none", log_target=True).sum(dim=1)
