"""`--recipe quick`: distillation from teacher outputs that are computed once, without augmentation."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.pruning.batches import Images, feed, size
from vitprune.pruning.families import has_family
from vitprune.pruning.process_group import current_group
from vitprune.pruning.student import as_student
from vitprune.pruning.tasks import CLASSIFICATION, Task
from vitprune.pruning.trainer import Batch, Recipe

FEATURE_WEIGHT, LABEL_WEIGHT = 5.0, 2.0
WARM_UP_SHARE = 0.1
# A tensor's step over its magnitude. One rate for all would ruin the layers with a small LayerScale in them.
TRANSFORMER_RATE = 1e-3
# A channel-pruned CNN has far more to relearn, and its BatchNorm makes long steps safe.
OTHER_RATE = 1e-2
BATCH_SIZE, TABLE_BATCH_SIZE = 16, 128


@dataclass(frozen=True)
class TeacherOutputs:
    """The targets of a distillation. `taps` and `scales` are a `TappedModel`'s; `labels` may be unusable."""

    features: Tensor
    logits: Tensor | None
    labels: Tensor | None
    taps: tuple[str, ...] = ()
    scales: Tensor | None = None
    task: Task = CLASSIFICATION


class QuickRecipe(Recipe):
    """The model stays in eval mode: in so few steps, dropout only pulls it away from the teacher."""

    def __init__(self, model: nn.Module, images: Images, targets: TeacherOutputs, seed: int) -> None:
        self._student = as_student(model, targets.taps, targets.scales)
        self._images, self._targets, self._seed = images, targets, seed
        self._device = next(model.parameters()).device
        self._variance = float(targets.features.var(dim=0, correction=0).mean()) + 1e-12
        self.epoch_images = size(images)
        rate = TRANSFORMER_RATE if has_family(model) else OTHER_RATE
        groups = [
            {"params": [each], "lr": rate * _magnitude(each)} for each in self._student.trainable_parameters()
        ]
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def batches(self, first_step: int) -> Iterator[Batch]:
        group = current_group()

        def read(batch: Tensor) -> tuple[Tensor, Tensor]:
            # An epoch's last batch may leave a process without an image.
            pixels = [self._images[index][0] for index in group.shard(batch).tolist()]
            return torch.stack(pixels) if pixels else torch.empty(0), batch

        for pixels, batch in feed(
            read, islice(self._indices(), first_step, None), self._device, self.epoch_images
        ):
            yield [(pixels, group.shard(batch))], len(batch)

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        teacher, task, device = self._targets, self._targets.task, images.device
        features, logits = self._student.features_and_logits(images)
        loss = (
            FEATURE_WEIGHT
            * functional.mse_loss(features, teacher.features[targets].to(device))
            / self._variance
        )
        if logits is None or teacher.logits is None:
            return loss
        logits = task.canonical(logits)
        loss = loss + task.distillation_loss(logits, teacher.logits[targets].to(device))
        if teacher.labels is None:
            return loss
        return loss + LABEL_WEIGHT * task.loss(logits, teacher.labels[targets].to(device))

    def rate_share(self, before: float, after: float) -> float:
        done = (before + after) / 2
        return min(done / WARM_UP_SHARE, (1 - done) / (1 - WARM_UP_SHARE))

    def _indices(self) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(self._seed)
        batch_size = TABLE_BATCH_SIZE if self._images[0][0].ndim == 1 else BATCH_SIZE
        while True:
            yield from torch.randperm(self.epoch_images, generator=generator).split(batch_size)


def _magnitude(parameter: Tensor) -> float:
    # The floor lets a tensor of zeros move too.
    return max(float(parameter.detach().norm()) / math.sqrt(parameter.numel()), 1e-3)
