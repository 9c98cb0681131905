"""Finetuning with the dense model as teacher."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.core.config import Recipe
from vitprune.core.progress import NO_DEADLINE, Deadline, Progress
from vitprune.pruning.feeding import feed
from vitprune.pruning.precision import rounding
from vitprune.pruning.score import Images, Score, kl_divergences, size
from vitprune.pruning.team import at_work
from vitprune.pruning.training import Training
from vitprune.pruning.width.pupil import learner

TEMPERATURE = 2.0
WARM_UP_SHARE = 0.1
PROGRESS_STEPS = 100


@dataclass(frozen=True)
class Lessons:
    """Images with the teacher's outputs, which are computed once, and their labels if those may be used."""

    images: Images
    features: Tensor
    logits: Tensor | None
    labels: Tensor | None


@dataclass(frozen=True)
class DistilOptions:
    """Training ends after `epochs` or at the deadline, whichever is first, and its schedule fits either.

    `relative_rate` is a tensor's step over its typical magnitude. One rate for all would wreck the
    layers that a small LayerScale was folded into.
    """

    epochs: float
    deadline: Deadline = NO_DEADLINE
    relative_rate: float = 1e-3
    batch_size: int = 16
    feature_weight: float = 5.0
    label_weight: float = 2.0
    checks: int = 3
    seed: int = 0
    bfloat16: bool = False
    recipe: Recipe = "quick"


class Distilled(NamedTuple):
    score: Score
    epochs: float


class Shelf(NamedTuple):
    """Where the training's state is put after each epoch, and found after a stop."""

    take: Callable[[], Mapping[str, Tensor] | None] = lambda: None
    put: Callable[[Mapping[str, Tensor]], None] | None = None


NO_SHELF = Shelf()


def distil(
    student: nn.Module,
    lessons: Lessons,
    judge: Callable[[nn.Module], Score],
    before: Score,
    options: DistilOptions,
    progress: Progress,
    shelf: Shelf = NO_SHELF,
) -> Distilled:
    """Trains in place. However it ends, it is on the best weights by `judge`, be they the first ones."""
    training = Training(student, before, options.relative_rate, progress)
    if state := at_work().led(shelf.take()):
        training.restore(state)
    try:
        progress.scalar("finetune/selection_accuracy", before.accuracy, 0)
        if options.epochs and not at_work().led(options.deadline.passed):
            _train(training, lessons, judge, options, progress, shelf)
    finally:
        training.end_on_best()
    return Distilled(training.best, training.images_seen / size(lessons.images))


def _train(
    training: Training,
    lessons: Lessons,
    judge: Callable[[nn.Module], Score],
    options: DistilOptions,
    progress: Progress,
    shelf: Shelf,
) -> None:
    student, images = training.student, size(lessons.images)
    spread = float(lessons.features.var(dim=0, correction=0).mean()) + 1e-12
    seconds = at_work().led(options.deadline.seconds_left)
    started, done_before = time.monotonic(), training.done
    team, device = at_work(), next(student.parameters()).device

    def read(batch: Tensor) -> tuple[Tensor, Tensor]:
        # An epoch's last batch may leave a process without an image.
        pixels = [lessons.images[index][0] for index in team.mine(batch).tolist()]
        return torch.stack(pixels) if pixels else torch.empty(0), batch

    def loss_of(pixels: Tensor, batch: Tensor, part: slice) -> Tensor:
        with rounding(device, options.bfloat16):
            return _loss(student, lessons, pixels[part], team.mine(batch)[part], spread, options)

    batches = islice(_endless_batches(images, options), training.steps, None)
    with progress.task("Finetuning", PROGRESS_STEPS) as advance:
        advance(int(done_before * PROGRESS_STEPS))
        for pixels, batch in feed(read, batches, device, images):
            if (was := training.done) >= 1:
                break
            loss = team.summed(training.learn(partial(loss_of, pixels, batch), len(pixels), len(batch)))
            if not loss.isfinite():
                progress.note("The finetuning loss is no longer finite. The best weights so far are kept.")
                break
            by_time = done_before + (1 - done_before) * team.led((time.monotonic() - started) / seconds)
            training.images_seen += len(batch)
            done = training.done = min(max(training.images_seen / images / options.epochs, by_time), 1)
            training.step(None, _schedule((was + done) / 2))
            progress.scalar("finetune/loss", loss.item(), training.images_seen)
            advance(int(done * PROGRESS_STEPS) - int(was * PROGRESS_STEPS))
            if int(done * options.checks) > int(was * options.checks):
                training.consider(score := judge(student))
                progress.scalar("finetune/selection_accuracy", score.accuracy, training.images_seen)
            if shelf.put and (done >= 1 or training.images_seen % images == 0):
                shelf.put(training.state())


def _loss(
    student: nn.Module, lessons: Lessons, pixels: Tensor, batch: Tensor, spread: float, options: DistilOptions
) -> Tensor:
    """The student stays in eval mode: with so few steps, dropout only pulls it away from the teacher."""
    device = pixels.device
    features, logits = learner(student).features_and_logits(pixels)
    loss = options.feature_weight * functional.mse_loss(features, lessons.features[batch].to(device)) / spread
    if logits is None or lessons.logits is None:
        return loss
    soft = kl_divergences(logits / TEMPERATURE, lessons.logits[batch].to(device) / TEMPERATURE).mean()
    loss = loss + TEMPERATURE**2 * soft
    if lessons.labels is None:
        return loss
    return loss + options.label_weight * functional.cross_entropy(logits, lessons.labels[batch].to(device))


def _endless_batches(count: int, options: DistilOptions) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(options.seed)
    while True:
        yield from torch.randperm(count, generator=generator).split(options.batch_size)


def _schedule(done: float) -> float:
    return min(done / WARM_UP_SHARE, (1 - done) / (1 - WARM_UP_SHARE))
