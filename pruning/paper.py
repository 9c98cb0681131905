"""`--recipe paper`: the long finetuning, with DeiT's settings and the dense model as a live teacher."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.data import Mixup, create_transform
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn import functional

from vitprune.core.card import Preprocessing
from vitprune.core.progress import Progress
from vitprune.pruning.distil import NO_SHELF, Distilled, DistilOptions, Shelf
from vitprune.pruning.feeding import feed
from vitprune.pruning.precision import rounding
from vitprune.pruning.score import Images, Score, kl_divergences, read_batch, size
from vitprune.pruning.team import at_work
from vitprune.pruning.training import Training

# A step's images are read and mixed a part at a time, so memory does not grow with the batch or the data.
IMAGES_PER_STEP, IMAGES_PER_PART = 1024, 64
RATE_PER_IMAGE, LEAST_RATE_SHARE, WEIGHT_DECAY = 5e-4 / 512, 0.01, 0.05
WARM_UP_EPOCHS, MOST_WARM_UP_SHARE = 5, 0.1
EMA_DECAY = 0.99996
LABEL_SHARE = 0.5


@dataclass(frozen=True)
class Course:
    """`images` are augmented, at the teacher's size. `classes` is None where no labels may be used."""

    images: Images
    teacher: nn.Module
    classes: int | None
    student_size: int | None = None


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


def train_long(
    student: nn.Module,
    course: Course,
    judge: Callable[[nn.Module], Score],
    before: Score,
    options: DistilOptions,
    progress: Progress,
    shelf: Shelf = NO_SHELF,
) -> Distilled:
    """Trains in place, and ends on the best by `judge` of each epoch's weights and their moving average."""
    team, device = at_work(), next(student.parameters()).device
    pace = _Pace(size(course.images), options.epochs)
    training = _LongTraining(student, before, pace, progress)
    if state := team.led(shelf.take()):
        training.restore(state)
    steps = range(training.steps, pace.steps)
    keys = pace.parts(steps, options.seed, team.mine(pace.starts))
    parts = feed(partial(_read_mixed, course), keys, device, len(steps) * pace.batch)

    def loss_of(pixels: Tensor, targets: Tensor, part: slice) -> Tensor:
        with rounding(device, options.bfloat16):
            return _loss(student, course, pixels[part], targets[part].to(device))

    try:
        for _ in progress.track("Finetuning", steps):
            loss = torch.zeros((), device=device)
            for _ in team.mine(pace.starts):
                pixels, targets = next(parts)
                loss += training.learn(partial(loss_of, pixels, targets), len(pixels), pace.batch)
            if not team.summed(loss).isfinite():
                progress.note("The finetuning loss is no longer finite. The best weights so far are kept.")
                break
            training.advance()
            progress.scalar("finetune/loss", loss.item(), training.images_seen)
            if training.done >= 1 or training.steps % pace.steps_per_epoch == 0:
                for tag, model in (("selection_accuracy", student), ("ema_accuracy", training.ema.module)):
                    training.consider(score := judge(model), model)
                    progress.scalar(f"finetune/{tag}", score.accuracy, training.images_seen)
                if shelf.put:
                    shelf.put(training.state())
    finally:
        training.end_on_best()
    return Distilled(training.best, training.steps / pace.steps_per_epoch)


class _Pace:
    """Each epoch leaves out the images that fill no batch. Mixup needs its images in pairs."""

    def __init__(self, images: int, epochs: float) -> None:
        self._images, self.batch = images, min(IMAGES_PER_STEP, images - images % 2)
        self.starts = range(0, self.batch, IMAGES_PER_PART)
        self.steps_per_epoch = images // self.batch
        self.steps = math.ceil(epochs * self.steps_per_epoch)

    def parts(self, steps: range, seed: int, starts: range) -> Iterator[tuple[list[int], int]]:
        """Each part's images and seed, which depend on neither a resumption nor the number of processes."""
        order = None
        for step in steps:
            epoch, place = divmod(step, self.steps_per_epoch)
            if order is None or place == 0:
                order = np.random.default_rng([seed, epoch]).permutation(self._images)
            batch = order[place * self.batch :][: self.batch]
            for start in starts:
                part_seed = int(np.random.SeedSequence([seed, step, start]).generate_state(1)[0])
                yield batch[start : start + IMAGES_PER_PART].tolist(), part_seed


class _LongTraining(Training):
    def __init__(self, student: nn.Module, before: Score, pace: _Pace, progress: Progress) -> None:
        super().__init__(student, before, 0.0, progress)
        self._pace, rate = pace, RATE_PER_IMAGE * pace.batch
        # Without the warm-up, a short run's average would never leave the starting weights.
        self.ema = ModelEmaV3(student, EMA_DECAY, use_warmup=True)
        self._parameters = list(student.requires_grad_().parameters())
        self._optimiser = create_optimizer_v2(student, "adamw", rate, WEIGHT_DECAY)
        self._schedule = CosineLRScheduler(
            self._optimiser,
            pace.steps,
            lr_min=LEAST_RATE_SHARE * rate,
            warmup_t=int(min(WARM_UP_EPOCHS * pace.steps_per_epoch, MOST_WARM_UP_SHARE * pace.steps)),
            t_in_epochs=False,
        )

    def advance(self) -> None:
        self._schedule.step_update(self.steps)
        self._update()
        self.ema.update(self.student, self.steps)
        self.images_seen, self.done = self.steps * self._pace.batch, self.steps / self._pace.steps

    def state(self) -> dict[str, Tensor]:
        return super().state() | {f"ema/{name}": each for name, each in self.ema.module.state_dict().items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self.ema.module.load_state_dict({name: state[f"ema/{name}"] for name in self.student.state_dict()})


def _read_mixed(course: Course, key: tuple[list[int], int]) -> tuple[Tensor, Tensor]:
    indices, seed = key
    mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=course.classes or 1)
    with _seeded(seed):
        pixels, labels = read_batch(course.images, indices)
        return mixup(pixels, labels if course.classes else torch.zeros_like(labels))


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


def _loss(student: nn.Module, course: Course, pixels: Tensor, targets: Tensor) -> Tensor:
    with torch.no_grad():
        taught = course.teacher(pixels).float()
    if course.student_size:
        pixels = functional.interpolate(pixels, [course.student_size] * 2, mode="bicubic", antialias=True)
    logits = student(pixels).float()
    soft = kl_divergences(logits, taught).mean()
    if not course.classes:
        return soft
    return (1 - LABEL_SHARE) * soft + LABEL_SHARE * functional.cross_entropy(logits, targets)
