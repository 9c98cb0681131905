"""`--recipe quick`: distillation from stored teacher outputs, and later from a live teacher on crops."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import count, islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.pruning.batches import Images, feed, readers, size
from vitprune.pruning.families import has_family
from vitprune.pruning.process_group import current_group
from vitprune.pruning.recipes.crops import cropped, draw_crops
from vitprune.pruning.student import as_student
from vitprune.pruning.tasks import CLASSIFICATION, Task
from vitprune.pruning.trainer import Batch, Recipe

FEATURE_WEIGHT, LABEL_WEIGHT = 5.0, 2.0
WARM_UP_SHARE = 0.1
# A tensor's step over its magnitude. One rate for all would ruin the layers with a small LayerScale in them.
TRANSFORMER_LEARNING_RATE = 1e-3
# A channel-pruned CNN has far more to relearn, and its BatchNorm makes long steps safe.
OTHER_LEARNING_RATE = 1e-2
# Adam's steps do not shrink with the loss. Below this relative error, a transformer's rate falls with it.
FULL_RATE_ERROR, MIN_RATE_SHARE = 0.5, 0.05
BATCH_SIZE, TABLE_BATCH_SIZE = 16, 128
# A transformer trains a third faster at twice the batch size, which pays once an epoch has steps enough.
MIN_IMAGES_FOR_DOUBLE_BATCH = 1_024
# Until then, the teacher's passes cost more than new views gain.
PLAIN_EPOCHS = 5
MAX_CACHED_BYTES = 2**29
# In place of an image's index: the teacher has yet to see this view.
CROPPED = -1


@dataclass(frozen=True)
class HeadLogits:
    """The teacher's logits, computed on demand. Stored, they would grow with the classes squared."""

    head: nn.Module
    inputs: Tensor

    def __getitem__(self, rows: Tensor) -> Tensor:
        return self.head(self.inputs[rows].to(next(self.head.parameters())))


@dataclass(frozen=True)
class TeacherOutputs:
    """The targets of a distillation.

    Attributes:
        labels: Those of the first images, if they are usable. Any further images have none.
        taps: A `TappedModel`'s, as are `scales`.
        channels: The dense model's features that the student has too; None for all.
    """

    features: Tensor
    logits: Tensor | HeadLogits | None
    labels: Tensor | None
    taps: tuple[str, ...] = ()
    scales: Tensor | None = None
    task: Task = CLASSIFICATION
    channels: Tensor | None = None


@dataclass(frozen=True)
class LiveTeacher:
    """The dense model, and the training images at its size. The student has had `epochs` of them already."""

    model: nn.Module
    images: Images
    epochs: float = 0.0


class QuickRecipe(Recipe):
    """The model stays in eval mode: in so few steps, dropout only pulls it away from the teacher.

    `relative_error` is the model's logit error at the start, over the dense logits' standard deviation.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Images,
        targets: TeacherOutputs,
        seed: int,
        live: LiveTeacher | None = None,
        relative_error: float = math.inf,
    ) -> None:
        self._student = as_student(model, targets.taps, targets.scales)
        self._images, self._targets, self._seed, self._live = images, targets, seed, live
        self._device = next(model.parameters()).device
        self._variance = float(targets.features.var(dim=0, correction=0).mean()) + 1e-12
        self.epoch_images = size(images)
        is_doubled = has_family(model) and self.epoch_images >= MIN_IMAGES_FOR_DOUBLE_BATCH
        self._batch_size = TABLE_BATCH_SIZE if images[0][0].ndim == 1 else BATCH_SIZE * (1 + is_doubled)
        share = max(MIN_RATE_SHARE, min(1.0, relative_error / FULL_RATE_ERROR))
        rate = share * TRANSFORMER_LEARNING_RATE if has_family(model) else OTHER_LEARNING_RATE
        groups = [
            {"params": [each], "lr": rate * _magnitude(each)} for each in self._student.trainable_parameters()
        ]
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def batches(self, first_step: int) -> Iterator[Batch]:
        group, live = current_group(), self._live
        epoch_bytes = self.epoch_images * (live.images if live else self._images)[0][0].nbytes
        is_cached = epoch_bytes <= MAX_CACHED_BYTES and not readers(self._device, self.epoch_images)

        def decode(images: Images, index: int) -> Tensor:
            return images[index][0]

        pixels_of = cache(decode) if is_cached else decode

        def read(key: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor]:
            batch, crops = key
            images = live.images if live and crops is not None else self._images
            # An epoch's last batch may leave a process without an image.
            if not (own := group.shard(batch).tolist()):
                return torch.empty(0), batch
            pixels = torch.stack([pixels_of(images, index) for index in own])
            if crops is None:
                return pixels, batch
            batch = batch.masked_fill(torch.arange(len(batch)) < len(batch) / 2, CROPPED)
            if (chosen := group.shard(batch) == CROPPED).any():
                pixels[chosen] = cropped(pixels[chosen], group.shard(crops)[chosen])
            return pixels, batch

        # A checkpoint lies at the end of an epoch, though it may have counted steps of another batch size.
        first_step -= first_step % math.ceil(self.epoch_images / self._batch_size)
        keys = islice(self._keys(), first_step, None)
        for pixels, batch in feed(read, keys, self._device, self.epoch_images):
            yield [(pixels, group.shard(batch))], len(batch)

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        labels, task = self._targets.labels, self._targets.task
        dense_features, dense_logits = self._teacher_outputs(images, targets)
        features, logits = self._student.features_and_logits(images)
        loss = FEATURE_WEIGHT * functional.mse_loss(features, dense_features) / self._variance
        if logits is None or dense_logits is None:
            return loss
        logits = task.canonical(logits)
        loss = loss + task.distillation_loss(logits, dense_logits)
        # A crop or a flip may change what an image shows.
        if labels is None or not (known := (targets != CROPPED) & (targets < len(labels))).any():
            return loss
        rows = known.nonzero()[:, 0]
        supervised = task.loss(logits[rows.to(logits.device)], labels[targets[rows]].to(logits.device))
        return loss + LABEL_WEIGHT * (len(rows) / len(targets)) * supervised

    def rate_share(self, before: float, after: float) -> float:
        done = (before + after) / 2
        return min(done / WARM_UP_SHARE, (1 - done) / (1 - WARM_UP_SHARE))

    @torch.no_grad()
    def _teacher_outputs(self, images: Tensor, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        stored = self._targets
        features = stored.features[indices].to(images.device)
        logits = None if stored.logits is None else stored.logits[indices].to(images.device)
        if self._live and (is_new := indices == CROPPED).any():
            teacher = as_student(self._live.model, stored.taps)
            new_features, new_logits = teacher.features_and_logits(images[is_new])
            if stored.channels is not None and stored.scales is not None:
                new_features = new_features[:, stored.channels] * stored.scales.to(features)
            features[is_new] = new_features.to(features)
            if logits is not None and new_logits is not None:
                logits[is_new] = stored.task.canonical(new_logits).to(logits)
        return features, logits

    def _keys(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each batch's indices and crops, which depend on neither a resumption nor the process count."""
        order, views = (torch.Generator().manual_seed(self._seed + offset) for offset in (0, 1))
        for epoch in count():
            is_augmented = self._live and self._live.epochs + epoch >= PLAIN_EPOCHS
            for batch in torch.randperm(self.epoch_images, generator=order).split(self._batch_size):
                yield batch, draw_crops(len(batch), views) if is_augmented else None


def _magnitude(parameter: Tensor) -> float:
    # The floor lets a tensor of zeros move too.
    return max(float(parameter.detach().norm()) / math.sqrt(parameter.numel()), 1e-3)
