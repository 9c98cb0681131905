"""The finetuning loop, and the interface of the recipes that it follows."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from vitprune.core.progress import Progress
from vitprune.pruning.attention_backward import trainable_attention
from vitprune.pruning.autocast import autocast
from vitprune.pruning.metrics import Score
from vitprune.pruning.micro_batches import MicroBatches
from vitprune.pruning.process_group import current_group

PROGRESS_STEPS = 100
# A paced training has this many rounds, each an equal share of its schedule.
ROUNDS = 20

# This process's images and targets, in parts, and the number of images that all processes have together.
Batch = tuple[Iterable[tuple[Tensor, Tensor]], int]
# From the number of a round to the images that it trains on.
Pace = Callable[[int], float]


@dataclass(frozen=True)
class TrainOptions:
    """The settings of a training, which ends after `epochs` or after the rounds of its `Pace`."""

    epochs: float
    validations: int = 1
    seed: int = 0
    bfloat16: bool = False
    recipe: str = "quick"
    is_further: bool = False


def unpaced(number: int) -> float:
    """The pace of a training that only its epochs end."""
    return math.inf


class Checkpoint(NamedTuple):
    """The storage of the trainer's state, which is saved at the ends of epochs and loaded after a stop."""

    load: Callable[[], Mapping[str, Tensor] | None] = lambda: None
    save: Callable[[Mapping[str, Tensor]], None] | None = None


class Recipe(ABC):
    """The data, loss, optimiser and schedule of a finetuning.

    Attributes:
        optimiser: Its learning rates are the schedule's peak.
        parameters: The optimiser's tensors, if a checkpoint numbers them in another order than its groups do.
        auxiliary: Any layers that are trained along with the model, but are no part of it.
        epoch_images: The images in one epoch.
        ema_decay: The decay of a moving average of the weights, which is then validated too.
        validates_each_epoch: Whether to validate after each epoch, and not `TrainOptions.validations` times.
    """

    optimiser: torch.optim.Optimizer
    parameters: Sequence[Tensor] = ()
    auxiliary: nn.Module = nn.Identity()
    epoch_images: int
    ema_decay: float | None = None
    validates_each_epoch = False

    @abstractmethod
    def batches(self, first_step: int) -> Iterator[Batch]: ...

    @abstractmethod
    def loss(self, images: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def rate_share(self, before: float, after: float) -> float:
        """The share of the peak learning rate, for a step between these shares of the schedule."""

    def settle(self) -> None:  # noqa: B027
        """Prepares the model for a validation. By default there is nothing to do."""


class Trainer:
    """A training in place. However it ends, the model has the best weights seen, be they the first ones."""

    def __init__(
        self, model: nn.Module, before: Score, recipe: Recipe, options: TrainOptions, progress: Progress
    ) -> None:
        self._model, self._recipe, self._options, self._progress = model, recipe, options, progress
        self._optimiser = recipe.optimiser
        self._rates = [group["lr"] for group in self._optimiser.param_groups]
        grouped = [each for group in self._optimiser.param_groups for each in group["params"]]
        self._parameters: list[Any] = list(recipe.parameters or grouped)
        places = {each: place for place, each in enumerate(grouped)}
        self._places = [places[each] for each in self._parameters]
        # Without the warm-up, a short run's average would never leave the starting weights.
        self._ema = ModelEmaV3(model, recipe.ema_decay, use_warmup=True) if recipe.ema_decay else None
        self._micro_batches = MicroBatches(progress)
        self._before = self._best = before
        self._best_weights: Mapping[str, Tensor] = copy.deepcopy(model.state_dict())
        self._steps = self._images_seen = 0
        self._done = 0.0

    def train(
        self, validate: Callable[[nn.Module], Score], checkpoint: Checkpoint, pace: Pace = unpaced
    ) -> tuple[Score, float]:
        """Returns the best score, and the epochs trained."""
        self._progress.scalar("finetune/selection_accuracy", self._best.accuracy, 0)
        if state := current_group().broadcast(checkpoint.load()):
            self._restore(state)
        # Under torchrun, only the first process has a pace.
        pace_of_all = cache(lambda number: current_group().broadcast(pace(number)))
        try:
            if self._done < 1 and pace_of_all(int(self._done * ROUNDS)):
                self._loop(validate, checkpoint, pace_of_all)
        finally:
            self._model.zero_grad()
            self._model.requires_grad_().load_state_dict(self._best_weights)
        return self._best, self._images_seen / self._recipe.epoch_images

    def _loop(self, validate: Callable[[nn.Module], Score], checkpoint: Checkpoint, pace: Pace) -> None:
        recipe, options, progress, saved_round = self._recipe, self._options, self._progress, -1
        with progress.task("Finetuning", PROGRESS_STEPS) as advance:
            advance(int(self._done * PROGRESS_STEPS))
            for parts, count in recipe.batches(self._steps):
                loss = current_group().all_reduce(self._backward(parts, count))
                if not loss.isfinite():
                    progress.note(
                        "The finetuning loss is no longer finite. The best weights so far are kept."
                    )
                    return
                was = self._done
                self._images_seen += count
                by_rounds = was + count / (ROUNDS * max(pace(int(was * ROUNDS)), 1))
                by_epochs = self._images_seen / recipe.epoch_images / options.epochs
                self._done = done = min(max(by_epochs, by_rounds), 1)
                self.step(recipe.rate_share(was, done))
                progress.scalar("finetune/loss", loss.item(), self._images_seen)
                advance(int(done * PROGRESS_STEPS) - int(was * PROGRESS_STEPS))
                ends_epoch = done >= 1 or self._images_seen % recipe.epoch_images == 0
                is_due = int(done * options.validations) > int(was * options.validations)
                if ends_epoch if recipe.validates_each_epoch else is_due:
                    self._validate(validate)
                # A small model's epoch can take no longer than its checkpoint does.
                is_new_round = int(done * ROUNDS) > saved_round
                if checkpoint.save and ends_epoch and (is_new_round or recipe.validates_each_epoch):
                    checkpoint.save(self._state())
                    saved_round = int(done * ROUNDS)
                if done >= 1:
                    return

    def _backward(self, parts: Iterable[tuple[Tensor, Tensor]], count: int) -> Tensor:
        """Accumulates the gradients of this process's images, and returns their share of the loss."""
        total = self._parameters[0].new_zeros(())
        for parameter in self._parameters:
            # Fresh tensors of this size would cost a page fault for every few values.
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()

        def differentiate(images: Tensor, targets: Tensor, part: slice) -> tuple[Tensor, tuple[Tensor, ...]]:
            precision = total.device, self._options.bfloat16
            with autocast(*precision), trainable_attention(*precision):
                loss = self._recipe.loss(images[part], targets[part]).float() * (len(images[part]) / count)
            # Unlike `backward`, this leaves nothing behind if it runs out of memory halfway.
            return loss.detach(), torch.autograd.grad(loss, self._parameters, materialize_grads=True)

        for images, targets in parts:
            for loss, gradients in self._micro_batches.map(
                partial(differentiate, images, targets), len(images)
            ):
                total += loss
                for parameter, gradient in zip(self._parameters, gradients, strict=True):
                    parameter.grad += gradient
        return total

    def step(self, rate_share: float) -> None:
        """One update along the accumulated gradients."""
        if current_group().size > 1:
            gradients = [each.grad for each in self._parameters]
            summed = current_group().all_reduce(nn.utils.parameters_to_vector(gradients))
            nn.utils.vector_to_parameters(summed, gradients)
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_share
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimiser.step()
        self._steps += 1
        if self._ema:
            self._ema.update(self._model, self._steps)

    def _validate(self, validate: Callable[[nn.Module], Score]) -> None:
        self._recipe.settle()
        # Each process has seen its own images, so their BatchNorm statistics differ.
        for name, statistic in self._model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                current_group().all_reduce(statistic).div_(current_group().size)
        models = {"selection": self._model} | ({"ema": self._ema.module} if self._ema else {})
        for name, model in models.items():
            score = validate(model)
            self._progress.scalar(f"finetune/{name}_accuracy", score.accuracy, self._images_seen)
            # Weights that are not finite can be right by chance.
            if math.isfinite(score.logit_error) and self._is_best(score):
                self._best, self._best_weights = score, copy.deepcopy(model.state_dict())

    def _is_best(self, score: Score) -> bool:
        """An earlier checkpoint is often ahead by chance, so the last also wins by a lower logit error."""
        is_nearer = score.logit_error < self._best.logit_error and score.rank > self._before.rank
        return score.rank > self._best.rank or (self._done >= 1 and is_nearer)

    def _state(self) -> dict[str, Tensor]:
        counters = torch.tensor([self._steps, self._images_seen, self._done], dtype=torch.float64)
        parts = {"best": self._best_weights, "score": self._best.as_tensors(), "run": {"counters": counters}}
        if self._done < 1:
            parts["now"], parts["auxiliary"] = self._model.state_dict(), self._recipe.auxiliary.state_dict()
            parts["ema"] = self._ema.module.state_dict() if self._ema else {}
            moments = self._optimiser.state_dict()["state"]
            parts |= {f"adam{index}": moments[place] for index, place in enumerate(self._places)}
        return {f"{part}/{name}": each for part, tensors in parts.items() for name, each in tensors.items()}

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        steps, images_seen, self._done = parts["run"]["counters"].tolist()
        self._steps, self._images_seen = int(steps), int(images_seen)
        self._best, self._best_weights = Score.from_tensors(parts["score"]), parts["best"]
        if self._done < 1:
            self._model.load_state_dict(parts["now"])
            self._recipe.auxiliary.load_state_dict(parts.get("auxiliary", {}))
            moments = {place: parts[f"adam{index}"] for index, place in enumerate(self._places)}
            self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})
            if self._ema:
                self._ema.module.load_state_dict(parts["ema"])
