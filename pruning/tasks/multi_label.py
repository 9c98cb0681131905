"""Multi-label classification: an image has every label whose logit is above 0."""

import torch
from torch import Tensor
from torch.nn import functional

from vitprune.pruning.tasks.base import Task
from vitprune.pruning.tasks.classification import TEMPERATURE, kl_divergences


class MultiLabel(Task):
    metric_names = ("sample_f1_agreement", "sample_f1")

    def image_scores(self, outputs: Tensor, answers: Tensor) -> Tensor:
        """The F1 score of each image's labels; 1 where it has none and none is predicted."""
        predicted = self.predictions(outputs)
        total = (predicted + answers).sum(dim=1)
        return torch.where(total > 0, 2 * (predicted * answers).sum(dim=1) / total, 1).double()

    def divergences(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        """The sum of the labels' binary KL divergences."""
        pairs = (functional.pad(each[..., None], (1, 0)) for each in (outputs, dense_outputs))
        return kl_divergences(*pairs).sum(dim=1)

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(outputs, answers, reduction="sum") / len(outputs)

    def predictions(self, outputs: Tensor) -> Tensor:
        return (outputs > 0).float()

    def distillation_loss(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        return TEMPERATURE**2 * super().distillation_loss(outputs / TEMPERATURE, dense_outputs / TEMPERATURE)
