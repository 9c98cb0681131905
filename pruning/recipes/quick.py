"""`--recipe quick`: distillation from the teacher's stored outputs for a few views of each image."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.pruning.batches import Images, feed, size
from vitprune.pruning.families import has_family
from vitprune.pruning.process_group import current_group
from vitprune.pruning.recipes.views import view_of
from vitprune.pruning.student import as_student, measure_batch_statistics
from vitprune.pruning.tasks import CLASSIFICATION, Task
from vitprune.pruning.trainer import Batch, Recipe

FEATURE_WEIGHT, LABEL_WEIGHT = 5.0, 2.0
WARM_UP_SHARE = 0.1
# A tensor's step over its magnitude. One rate for all would ruin the layers with a small LayerScale in them.
TRANSFORMER_LEARNING_RATE = 1e-3
# A channel-pruned CNN has far more to relearn, and its BatchNorm makes long steps safe.
OTHER_LEARNING_RATE = 1e-2
# At the full rate, a CNN's further finetuning first undoes the last one, and ends no better.
FURTHER_RATE_SHARE = 0.3
# Adam's steps do not shrink with the loss. Below this relative error, a transformer's rate falls with it.
FULL_RATE_ERROR, MIN_RATE_SHARE = 0.5, 0.05
BATCH_SIZE, TABLE_BATCH_SIZE = 16, 128
# A model trains a third faster at twice the batch size, which pays once an epoch has steps enough.
MIN_IMAGES_FOR_DOUBLE_BATCH = 512
# The batches that BatchNorm's statistics are measured on, before a validation.
STATISTICS_BATCHES = 8


@dataclass(frozen=True)
class HeadLogits:
    """The teacher's logits, computed on demand. Stored, they would grow with the classes squared."""

    head: nn.Module
    inputs: Tensor

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        return self.head(self.inputs[rows].to(next(self.head.parameters())))


@dataclass(frozen=True)
class TeacherOutputs:
    """The targets of a distillation, with a row for each image in view 0, then for each in view 1, and so on.

    Attributes:
        labels: Those of the first images, if they are usable. Any further images have none.
        taps: A `TappedModel`'s, as are `scales`.
        link: The layer from a pretrained student's features to these. It is trained along, and then dropped.
    """

    features: Tensor
    logits: Tensor | HeadLogits | None
    labels: Tensor | None
    taps: tuple[str, ...] = ()
    scales: Tensor | None = None
    task: Task = CLASSIFICATION
    link: nn.Module | None = None


class QuickRecipe(Recipe):
    """The model stays in eval mode: in so few steps, dropout only pulls it away from the teacher.

    `relative_error` is the model's logit error at the start, over the dense logits' standard deviation.
    `shape` is the height and the width that the model is shown the images at, if not their own.
    `is_further` says that the model has had a whole finetuning as it is.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Images,
        targets: TeacherOutputs,
        seed: int,
        shape: tuple[int, ...] | None = None,
        relative_error: float = math.inf,
        is_further: bool = False,
    ) -> None:
        self._model, self._student = model, as_student(model, targets.taps, targets.scales)
        self._images, self._targets, self._seed, self._shape = images, targets, seed, shape
        self._device = next(model.parameters()).device
        self._variance = float(targets.features.var(dim=0, correction=0).mean()) + 1e-12
        self.epoch_images = size(images)
        is_doubled = self.epoch_images >= MIN_IMAGES_FOR_DOUBLE_BATCH
        self._batch_size = TABLE_BATCH_SIZE if images[0][0].ndim == 1 else BATCH_SIZE * (1 + is_doubled)
        share = max(MIN_RATE_SHARE, min(1.0, relative_error / FULL_RATE_ERROR))
        other_rate = OTHER_LEARNING_RATE * (FURTHER_RATE_SHARE if is_further else 1)
        rate = share * TRANSFORMER_LEARNING_RATE if has_family(model) else other_rate
        self.auxiliary, by_magnitude = targets.link or nn.Identity(), defaultdict(list)
        self.parameters = [*self._student.trainable_parameters(), *self.auxiliary.parameters()]
        for each in self.parameters:
            by_magnitude[_magnitude(each)].append(each)
        groups = [{"params": own, "lr": rate * magnitude} for magnitude, own in by_magnitude.items()]
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def batches(self, first_step: int) -> Iterator[Batch]:
        group = current_group()

        def read(rows: Tensor) -> tuple[Tensor, Tensor]:
            # An epoch's last batch may leave a process without an image.
            own = group.shard(rows).tolist()
            return torch.stack(list(map(self._pixels, own))) if own else torch.empty(0), rows

        # A checkpoint lies at the end of an epoch, though it may have counted steps of another batch size.
        first_step -= first_step % math.ceil(self.epoch_images / self._batch_size)
        keys = islice(self._rows(), first_step, None)
        for pixels, rows in feed(read, keys, self._device, self.epoch_images):
            yield [(pixels, group.shard(rows))], len(rows)

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        stored, labels, task = self._targets, self._targets.labels, self._targets.task
        features, logits = self._student.features_and_logits(images)
        dense_features = stored.features[targets].to(images.device)
        loss = FEATURE_WEIGHT * functional.mse_loss(self.auxiliary(features), dense_features) / self._variance
        if logits is None or stored.logits is None:
            return loss
        logits = task.canonical(logits)
        loss = loss + task.distillation_loss(logits, stored.logits[targets].detach().to(images.device))
        # A crop or a flip may change what an image shows, so only view 0 has labels.
        if labels is None or not (known := targets < len(labels)).any():
            return loss
        rows = known.nonzero()[:, 0]
        supervised = task.loss(logits[rows.to(logits.device)], labels[targets[rows]].to(logits.device))
        return loss + LABEL_WEIGHT * (len(rows) / len(targets)) * supervised

    def rate_share(self, before: float, after: float) -> float:
        done = (before + after) / 2
        return min(done / WARM_UP_SHARE, (1 - done) / (1 - WARM_UP_SHARE))

    def settle(self) -> None:
        # The first rows are the images themselves, as the model will get them. Every process takes the same.
        order = torch.randperm(self.epoch_images, generator=torch.Generator().manual_seed(self._seed))
        batches = order.split(self._batch_size)[:STATISTICS_BATCHES]
        full = (each.tolist() for each in batches if len(each) == self._batch_size)
        measure_batch_statistics(
            self._model, (torch.stack(list(map(self._pixels, rows))).to(self._device) for rows in full)
        )

    def _pixels(self, row: int) -> Tensor:
        view, index = divmod(row, self.epoch_images)
        image = self._images[index][0]
        return view_of(image, view, index, self._shape or image.shape[1:]) if image.ndim == 3 else image

    def _rows(self) -> Iterator[Tensor]:
        """Yields each batch's rows of the targets. An epoch shows each image once, in its next view."""
        order, images = torch.Generator().manual_seed(self._seed), self.epoch_images
        views = len(self._targets.features) // images
        for epoch in count():
            for batch in torch.randperm(images, generator=order).split(self._batch_size):
                yield (batch + epoch + self._seed) % views * images + batch


def _magnitude(parameter: Tensor) -> float:
    """Returns a tensor's root mean square, to the nearest power of the square root of 2.

    The fused optimiser launches its kernels once for each learning rate, so tensors must share those.
    """
    # The floor lets a tensor of zeros move too.
    exact = max(float(parameter.detach().norm()) / math.sqrt(parameter.numel()), 1e-3)
    return 2 ** (round(2 * math.log2(exact)) / 2)
