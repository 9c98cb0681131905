"""Embeddings: a vector for each image or each token, of which only the direction counts."""

from torch import Tensor
from torch.nn import functional

from vitprune.pruning.tasks.base import Task

# Between unrelated images, 1 less the cosine is a tenth or so of a classifier's divergence.
DISTILLATION_WEIGHT = 10.0


class Embeddings(Task):
    metric_names = ("similarity", "similarity")

    def image_scores(self, outputs: Tensor, answers: Tensor) -> Tensor:
        """The cosine, or its mean over an image's tokens."""
        cosines = functional.cosine_similarity(outputs, answers, dim=-1).clamp(max=1)
        return cosines.reshape(len(cosines), -1).mean(dim=1)

    def divergences(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        return 1 - self.image_scores(outputs, dense_outputs)

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return self.divergences(outputs, answers).mean()

    def normalised(self, outputs: Tensor) -> Tensor:
        return (functional.normalize(outputs, dim=-1) * outputs.shape[-1] ** 0.5).flatten(1)

    def distillation_loss(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        return DISTILLATION_WEIGHT * self.loss(outputs, dense_outputs)
