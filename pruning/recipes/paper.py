"""`--recipe paper`: the long finetuning, with DeiT's settings and the dense model as a live teacher."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from timm.data import Mixup, create_transform
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torch.nn import functional

from vitprune.core.card import Preprocessing
from vitprune.pruning.batches import Images, feed, read_batch, size
from vitprune.pruning.process_group import current_group
from vitprune.pruning.tasks import CLASSIFICATION
from vitprune.pruning.trainer import Batch, Recipe, TrainOptions

# A step's images are read and mixed a part at a time, so memory does not grow with the batch or the data.
IMAGES_PER_STEP, IMAGES_PER_PART = 1024, 64
RATE_PER_IMAGE, MIN_RATE_SHARE, WEIGHT_DECAY = 5e-4 / 512, 0.01, 0.05
WARM_UP_EPOCHS, MAX_WARM_UP_SHARE = 5, 0.1
LABEL_SHARE = 0.5


def augmentation(preprocessing: Preprocessing) -> Any:
    # RandAugment's fill colour is an RGB one.
    policy = "rand-m9-mstd0.5-inc1" if preprocessing.input_size[0] == 3 else None
    return create_transform(
        preprocessing.input_size,
        is_training=True,
        auto_augment=policy,
        interpolation=preprocessing.interpolation,
        mean=preprocessing.mean,
        std=preprocessing.std,
        re_prob=0.25,
        re_mode="pixel",
    )


class PaperRecipe(Recipe):
    """Each epoch leaves out the images that fill no batch. Mixup needs its images in pairs.

    Args:
        model: The student, which takes images of `image_size` if that is given.
        teacher: The dense model.
        images: The augmented images, at the teacher's size.
        classes: The number of classes, or None where no labels may be used.
    """

    ema_decay = 0.99996
    validates_each_epoch = True

    def __init__(
        self,
        model: nn.Module,
        teacher: nn.Module,
        images: Images,
        classes: int | None,
        image_size: int | None,
        options: TrainOptions,
    ) -> None:
        self._model, self._teacher, self._images = model, teacher, images
        self._classes, self._image_size, self._options = classes, image_size, options
        self._batch_size = min(IMAGES_PER_STEP, size(images) - size(images) % 2)
        self._epoch_steps = size(images) // self._batch_size
        self._steps = math.ceil(options.epochs * self._epoch_steps)
        self.epoch_images = self._epoch_steps * self._batch_size
        rate = RATE_PER_IMAGE * self._batch_size
        self.optimiser = create_optimizer_v2(model.requires_grad_(), "adamw", rate, WEIGHT_DECAY)

    def batches(self, first_step: int) -> Iterator[Batch]:
        starts = current_group().shard(range(0, self._batch_size, IMAGES_PER_PART))
        steps, device = range(first_step, self._steps), next(self._model.parameters()).device
        parts = feed(self._read_mixed, self._keys(steps, starts), device, len(steps) * self._batch_size)
        return ((islice(parts, len(starts)), self._batch_size) for _ in steps)

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        with torch.no_grad():
            teacher_logits = CLASSIFICATION.canonical(self._teacher(images)).float()
        if self._image_size:
            images = functional.interpolate(images, [self._image_size] * 2, mode="bicubic", antialias=True)
        logits = CLASSIFICATION.canonical(self._model(images)).float()
        soft = CLASSIFICATION.divergences(logits, teacher_logits).mean()
        if not self._classes:
            return soft
        return (1 - LABEL_SHARE) * soft + LABEL_SHARE * functional.cross_entropy(logits, targets.to(logits))

    def rate_share(self, before: float, after: float) -> float:
        warm_up = int(min(WARM_UP_EPOCHS * self._epoch_steps, MAX_WARM_UP_SHARE * self._steps)) / self._steps
        if before < warm_up:
            return before / warm_up
        return MIN_RATE_SHARE + (1 - MIN_RATE_SHARE) * (1 + math.cos(math.pi * before)) / 2

    def _keys(self, steps: range, starts: range) -> Iterator[tuple[list[int], int]]:
        """Each part's images and seed, which depend on neither a resumption nor the number of processes."""
        seed, order = self._options.seed, None
        for step in steps:
            epoch, index = divmod(step, self._epoch_steps)
            if order is None or index == 0:
                order = np.random.default_rng([seed, epoch]).permutation(size(self._images))
            batch = order[index * self._batch_size :][: self._batch_size]
            for start in starts:
                part_seed = int(np.random.SeedSequence([seed, step, start]).generate_state(1)[0])
                yield batch[start : start + IMAGES_PER_PART].tolist(), part_seed

    def _read_mixed(self, key: tuple[list[int], int]) -> tuple[Tensor, Tensor]:
        indices, seed = key
        mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=self._classes or 1)
        with _seeded(seed):
            pixels, labels = read_batch(self._images, indices)
            return mixup(pixels, labels if self._classes else torch.zeros_like(labels))


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """timm's augmentation draws from all three global generators."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
