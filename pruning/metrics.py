"""Scores of a model's outputs, against the labels and against the dense model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.metrics import f1_score
from torch import Tensor

from vitprune.core.errors import InputError, first_line
from vitprune.core.intervals import CONFIDENCE, widened
from vitprune.core.plan import Floats, Masks
from vitprune.core.profile import ranked_error
from vitprune.core.recall import Recalls
from vitprune.core.result import Estimate
from vitprune.pruning.tasks import CLASSIFICATION
from vitprune.pruning.tasks.base import Task, has_labels
from vitprune.pruning.tasks.classification import Classification

# From the labels and the probabilities of all classes to a number from 0 to 1. Greater is better.
Metric = Callable[[np.ndarray, np.ndarray], float]
RESAMPLES = 400


@dataclass(frozen=True)
class Score:
    """A model's results on each image, as its `Task` defines them: its mark, divergence and logit error.

    Under a `Metric`, `correct` holds the metric's one value. `class_drop_points` is the recall lost by the
    class that lost most.
    """

    correct: Masks | Floats
    agreement: float
    divergences: Floats
    logit_errors: Floats
    has_labels: bool
    class_drop_points: float = 0.0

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
        return (self.accuracy if self.has_labels else 0.0, -ranked_error(self.logit_error, self.agreement))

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
    """The dense model's canonical outputs on some images, and their labels."""

    dense_logits: Tensor
    labels: Tensor
    metric: Metric | None = None
    task: Task = CLASSIFICATION

    @property
    def answers(self) -> Tensor:
        return self.task.answers(self.dense_logits, self.labels)

    @property
    def logit_std(self) -> float:
        """The logit error of a model that gives the mean output for every image."""
        return float(self.task.normalised(self.dense_logits).var(dim=0, correction=0).mean().sqrt())

    def first(self, count: int | None) -> "Reference":
        return replace(self, dense_logits=self.dense_logits[:count], labels=self.labels[:count])

    def score(self, logits: Tensor) -> Score:
        logits, dense = logits.cpu(), self.dense_logits
        task = self.task.scaled_to(dense)
        scores = task.image_scores(logits, self.answers)
        correct = (scores.double() if scores.is_floating_point() else scores).numpy()
        recalls, answers = None, self.answers
        if isinstance(task, Classification) and answers.min() >= 0:
            recalls = Recalls.of(answers.numpy(), task.image_scores(dense, answers).numpy(), correct)
        if self.metric:
            correct = np.array([self._metric_of(answers.numpy(), _probabilities(logits))])
        return Score(
            correct=correct,
            agreement=100 * float(task.image_scores(logits, task.predictions(dense)).double().mean()),
            divergences=task.divergences(logits, dense).clamp(min=0).double().numpy(),
            logit_errors=task.errors(logits, dense),
            has_labels=has_labels(self.labels),
            class_drop_points=float(recalls.drop_points.max()) if recalls else 0.0,
        )

    def metric_drop(self, logits: Tensor) -> Estimate:
        """The points of the metric lost. Its paired bootstrap is within each class, so none is left out."""

        dense = _probabilities(self.dense_logits)
        pruned = _probabilities(logits)
        labels = self.answers.numpy()

        def lost(rows: np.ndarray | slice) -> float:
            return 100 * (
                self._metric_of(labels[rows], dense[rows]) - self._metric_of(labels[rows], pruned[rows])
            )

        rng, order = np.random.default_rng(0), labels.argsort(kind="stable")
        _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
        firsts, sizes = starts.repeat(counts), counts.repeat(counts)
        draws = [lost(order[firsts + rng.integers(sizes)]) for _ in range(RESAMPLES)]
        low, high = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).tolist()
        # The effective size of a sample in which all classes weigh alike.
        images = len(counts) ** 2 / float((1 / counts).sum())
        return widened(Estimate(lost(slice(None)), low, high), images)

    def _metric_of(self, labels: np.ndarray, probabilities: np.ndarray) -> float:
        assert self.metric
        advice = "It is given the labels and each class's probability, and must return a number from 0 to 1."
        try:
            value = float(self.metric(labels, probabilities))
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"metric fails: {first_line(error)}. {advice}") from error
        # A sum of shares, such as the average precision, can pass 1 by a rounding error.
        if not 0 <= round(value, 9) <= 1:
            raise InputError(f"metric returns {value}. {advice}")
        return value


def f1(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The F1 score of class 1 where there are two classes, and else the mean over the classes."""
    average = "binary" if probabilities.shape[1] == 2 else "macro"
    # scikit-learn takes many classes for a sign of a regression.
    with warnings.catch_warnings(action="ignore"):
        return float(f1_score(labels, probabilities.argmax(axis=1), average=average, zero_division=0.0))


def balanced_accuracy(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean recall of the classes that have images."""
    images, hits = np.bincount(labels), np.bincount(labels, probabilities.argmax(axis=1) == labels)
    return float(np.mean(hits[images > 0] / images[images > 0]))


METRICS: dict[str, Metric] = {"f1": f1, "balanced-accuracy": balanced_accuracy}


def accuracy_of(outputs: Tensor, labels: Tensor, task: Task) -> float:
    """The task's metric of a model's outputs, where there is no dense model to compare with."""
    outputs = task.canonical(outputs)
    return Reference(outputs, labels, task=task).score(outputs).accuracy


def _probabilities(logits: Tensor) -> np.ndarray:
    return logits.nan_to_num().softmax(dim=1).cpu().numpy()
