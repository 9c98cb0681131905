"""Finetuning with the dense model as teacher."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitprune.core.progress import NO_DEADLINE, Deadline, Progress
from vitprune.pruning.families import vit
from vitprune.pruning.precision import rounding
from vitprune.pruning.score import Images, Score, kl_divergences, size

TEMPERATURE = 2.0
WARM_UP_SHARE = 0.1
PROGRESS_STEPS = 100


@dataclass(frozen=True)
class Lessons:
    """Images with the teacher's outputs, which are computed once, and their labels if those may be used."""

    images: Images
    features: Tensor
    logits: Tensor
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


class Distilled(NamedTuple):
    score: Score
    epochs: float


def distil(
    student: vit.Model,
    lessons: Lessons,
    judge: Callable[[nn.Module], Score],
    before: Score,
    options: DistilOptions,
    progress: Progress,
) -> Distilled:
    """Trains in place, and ends on the weights that `judge` scored best, be they those that it began with."""
    best, best_weights = before, copy.deepcopy(student.state_dict())
    parameters = vit.unfreeze_body(student)
    rates = [options.relative_rate * _magnitude(parameter) for parameter in parameters]
    groups = [{"params": [parameter]} for parameter in parameters]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    spread = float(lessons.features.var(dim=0, correction=0).mean()) + 1e-12

    started, seconds = time.monotonic(), options.deadline.seconds_left
    seen, done, checks = 0, 0.0, 0
    progress.scalar("finetune/selection_accuracy", before.accuracy, 0)
    with progress.task("Finetuning", PROGRESS_STEPS) as advance:
        for batch in _endless_batches(size(lessons.images), options):
            if done >= 1 or not options.epochs or not seconds:
                break
            with rounding(parameters[0].device, options.bfloat16):
                loss = _loss(student, lessons, batch, spread, options)
            if not loss.isfinite():
                progress.note("The finetuning loss is no longer finite. The best weights so far are kept.")
                break
            seen += len(batch)
            was = done
            done = min(
                max(seen / size(lessons.images) / options.epochs, (time.monotonic() - started) / seconds), 1
            )
            for group, rate in zip(optimiser.param_groups, rates, strict=True):
                group["lr"] = rate * _schedule((was + done) / 2)
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimiser.step()
            progress.scalar("finetune/loss", loss.item(), seen)
            advance(int(done * PROGRESS_STEPS) - int(was * PROGRESS_STEPS))

            if int(done * options.checks) > checks:
                checks = int(done * options.checks)
                score = judge(student)
                progress.scalar("finetune/selection_accuracy", score.accuracy, seen)
                if score.rank > best.rank:
                    best, best_weights = score, copy.deepcopy(student.state_dict())
    optimiser.zero_grad()
    student.requires_grad_().load_state_dict(best_weights)
    return Distilled(best, seen / size(lessons.images))


def _loss(
    student: vit.Model, lessons: Lessons, batch: Tensor, spread: float, options: DistilOptions
) -> Tensor:
    """The student stays in eval mode: with so few steps, dropout only pulls it away from the teacher."""
    device = next(student.parameters()).device
    images = [lessons.images[index][0] for index in batch.tolist()]
    features, logits = vit.features_and_logits(student, torch.stack(images).to(device))
    soft = kl_divergences(logits / TEMPERATURE, lessons.logits[batch].to(device) / TEMPERATURE).mean()
    aligned = functional.mse_loss(features, lessons.features[batch].to(device)) / spread
    loss = TEMPERATURE**2 * soft + options.feature_weight * aligned
    if lessons.labels is None:
        return loss
    return loss + options.label_weight * functional.cross_entropy(logits, lessons.labels[batch].to(device))


def _endless_batches(count: int, options: DistilOptions) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(options.seed)
    while True:
        yield from torch.randperm(count, generator=generator).split(options.batch_size)


def _schedule(done: float) -> float:
    return min(done / WARM_UP_SHARE, (1 - done) / (1 - WARM_UP_SHARE))


def _magnitude(parameter: Tensor) -> float:
    # The floor lets a tensor of zeros move too.
    return max(float(parameter.detach().norm()) / math.sqrt(parameter.numel()), 1e-3)
