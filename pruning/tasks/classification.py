"""Classification: one class for each image. A single logit is that of class 1 against class 0."""

from torch import Tensor
from torch.nn import functional

from vitprune.pruning.tasks.base import Task

TEMPERATURE = 2.0


class Classification(Task):
    metric_names = ("agreement", "top1")

    def image_scores(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return self.predictions(outputs) == answers

    def divergences(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        return kl_divergences(outputs, dense_outputs)

    def loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, answers)

    def canonical(self, outputs: Tensor) -> Tensor:
        outputs = super().canonical(outputs)
        return functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=1)

    def normalised(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(dim=1, keepdim=True)

    def distillation_loss(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        """Hinton's, at `TEMPERATURE`."""
        return TEMPERATURE**2 * super().distillation_loss(outputs / TEMPERATURE, dense_outputs / TEMPERATURE)

    def can_train_on(self, labels: Tensor, outputs: int) -> bool:
        # Labels that leave out some of the head's classes would teach the model never to predict those.
        return set(labels.tolist()) == set(range(outputs))


def kl_divergences(logits: Tensor, dense_logits: Tensor) -> Tensor:
    """In nats, with the classes along the last axis."""
    logs, dense_logs = logits.log_softmax(dim=-1), dense_logits.log_softmax(dim=-1)
    return functional.kl_div(logs, dense_logs, reduction="none", log_target=True).sum(dim=-1)
