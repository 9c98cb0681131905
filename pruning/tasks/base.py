"""The interface of a task."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from vitprune.core.plan import Floats


class Task(ABC):
    """The meaning of a model's outputs: how they are scored, compared and distilled.

    Labels are class indices, or a row of floats for each image. Without labels, each image has the index -1.

    Attributes:
        metric_names: The metric's name in `result.json`, without labels and with them.
    """

    metric_names: ClassVar[tuple[str, str]]

    @abstractmethod
    def image_scores(self, outputs: Tensor, answers: Tensor) -> Tensor:
        """Each image's score, which is 1 at best. Their mean is the metric."""

    @abstractmethod
    def divergences(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        """Each image's divergence from the dense model's outputs."""

    @abstractmethod
    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        """The mean supervised loss."""

    def canonical(self, outputs: Tensor) -> Tensor:
        """A model's outputs, in the shape that the other methods take."""
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def predictions(self, outputs: Tensor) -> Tensor:
        """The outputs in the form of labels."""
        return outputs

    def answers(self, dense_outputs: Tensor, labels: Tensor) -> Tensor:
        """The labels; without them, the dense model's predictions."""
        return labels if has_labels(labels) else self.predictions(dense_outputs)

    def normalised(self, outputs: Tensor) -> Tensor:
        """A row for each image, without any part of the outputs that changes no prediction."""
        return outputs

    def errors(self, outputs: Tensor, dense_outputs: Tensor) -> Floats:
        """Each image's logit error: the root mean square difference of the normalised outputs."""
        differences = self.normalised(outputs) - self.normalised(dense_outputs)
        return differences.square().mean(dim=1).sqrt().double().numpy()

    def distillation_loss(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        return self.divergences(outputs, dense_outputs).mean()

    def can_train_on(self, labels: Tensor, outputs: int) -> bool:
        return has_labels(labels)

    def scaled_to(self, dense_outputs: Tensor) -> "Task":
        """The task with losses that do not depend on the unit of these outputs."""
        return self


def has_labels(encoded: object) -> bool:
    """Tells whether an encoded label, or any of several, is known."""
    labels = torch.as_tensor(encoded)
    return labels.is_floating_point() or bool((labels >= 0).any())
