"""How well a model's outputs do, against the labels and against the dense model.

Outputs are logits, or a backbone's features, shaped (images, tokens, channels).
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset, Subset, default_collate

from vitprune.core.plan import Floats, Masks
from vitprune.core.progress import SILENT, Progress
from vitprune.pruning.feeding import feed
from vitprune.pruning.portions import Portions

Images = Dataset[tuple[Tensor, int]]
IMAGES_PER_BATCH = 16


@dataclass(frozen=True)
class Score:
    """For each image, the KL divergence from the dense model's prediction in nats, and the logits' error.

    The divergence says more of the accuracy lost, but on few images those near a class boundary rule it.
    Of features, `correct` is each image's mean cosine to the dense model's tokens, and the divergence is
    what that lacks of 1.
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
        """Greater is better. Without labels, accuracy is only a noisier sign of how faithful a model is."""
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
        return cls(
            np.concatenate(correct),
            float(
                np.average([part.agreement for part in parts], weights=[len(part.correct) for part in parts])
            ),
            np.concatenate([part.divergences for part in parts]),
            np.concatenate([part.logit_errors for part in parts]),
            parts[0].has_labels,
        )


@dataclass(frozen=True)
class Reference:
    """The dense model's logits on some images, and their labels. Its pick replaces a negative label."""

    dense_logits: Tensor
    labels: Tensor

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
        return Score((picks == self.answers).numpy(), agreement, divergences, errors, has_labels)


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


def first(images: Images, count: int) -> Images:
    return Subset(images, range(min(count, size(images))))


def size(images: Images) -> int:
    return len(images)  # type: ignore[arg-type]


def read_batch(images: Images, indices: Iterable[int]) -> tuple[Tensor, Tensor]:
    pixels, labels = default_collate([images[index] for index in indices])
    return pixels, labels


@torch.no_grad()
def run_over(
    function: Callable[[Tensor], Tensor],
    images: Images,
    device: torch.device | str,
    progress: Progress = SILENT,
    title: str = "",
    batch_size: int = IMAGES_PER_BATCH,
) -> tuple[Tensor, Tensor]:
    """The function's outputs for all the images, and their labels, both on the CPU."""

    def run(batch: Tensor) -> Tensor:
        # A copy, or a class token would keep all its batch's other tokens alive.
        return function(batch).to("cpu", torch.float32, copy=True)

    outputs: list[Tensor] = []
    labels, portions, everything = [], Portions(progress), range(size(images))
    keys = [everything[start : start + batch_size] for start in everything[::batch_size]]
    with progress.task(title, size(images)) as advance:
        for batch, batch_labels in feed(
            partial(read_batch, images), keys, torch.device(device), size(images)
        ):
            outputs += portions.apply(run, batch)
            labels.append(batch_labels)
            advance(len(batch))
    return torch.cat(outputs), torch.cat(labels)
