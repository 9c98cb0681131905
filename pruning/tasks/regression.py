"""Regression: one or more numbers for each image."""

from dataclasses import dataclass

from torch import Tensor

from vitprune.pruning.tasks.base import Task


@dataclass(frozen=True, eq=False)
class Regression(Task):
    """The losses are squared errors over each output's `variance`."""

    variance: Tensor | None = None

    metric_names = ("r2_agreement", "r2")

    def image_scores(self, outputs: Tensor, answers: Tensor) -> Tensor:
        """Each image's term of the coefficient of determination, averaged over the outputs."""
        return 1 - self.scaled_to(answers).divergences(outputs, answers).double()

    def divergences(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        variance = 1 if self.variance is None else self.variance.to(outputs.device)
        return ((outputs - dense_outputs).square() / variance).mean(dim=1)

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return self.divergences(outputs, answers).mean()

    def scaled_to(self, dense_outputs: Tensor) -> "Regression":
        return Regression(dense_outputs.var(dim=0, correction=0).clamp(min=1e-12))
