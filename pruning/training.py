"""A student in training: its optimiser, its best weights so far, and how far it has come."""

import copy
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from vitprune.core.progress import SILENT, Progress
from vitprune.pruning.portions import Portions
from vitprune.pruning.score import Score
from vitprune.pruning.team import at_work
from vitprune.pruning.width.pupil import learner


class Training:
    """`done` is the share of the schedule that is behind it."""

    def __init__(
        self, student: nn.Module, before: Score, relative_rate: float, progress: Progress = SILENT
    ) -> None:
        self.student, self.best = student, before
        self.steps, self.images_seen, self.done = 0, 0, 0.0
        self._best_weights: Mapping[str, Tensor] = copy.deepcopy(student.state_dict())
        self._parameters = learner(student).unfreeze_body()
        self._rates = [relative_rate * _magnitude(parameter) for parameter in self._parameters]
        groups = [{"params": [parameter]} for parameter in self._parameters]
        self.student.zero_grad()
        self._portions = Portions(progress)
        self._optimiser: torch.optim.Optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def learn(self, loss_of: Callable[[slice], Tensor], count: int, total: int) -> Tensor:
        """Adds the gradients of `count` of a step's `total` images, and returns their part of its loss."""

        def differentiate(part: slice) -> tuple[Tensor, tuple[Tensor, ...]]:
            loss = loss_of(part).float() * ((part.stop - part.start) / total)
            # Unlike `backward`, this leaves nothing behind if it runs out of memory halfway.
            return loss.detach(), torch.autograd.grad(loss, self._parameters, materialize_grads=True)

        summed = self._parameters[0].new_zeros(())
        for loss, gradients in self._portions.map(differentiate, count):
            summed += loss
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                if parameter.grad is None:
                    # Fused Adam needs the parameter's layout, and two gradients may share one tensor.
                    parameter.grad = torch.empty_like(parameter).copy_(gradient)
                else:
                    parameter.grad += gradient
        return summed

    def step(self, loss: Tensor | None, rate_share: float) -> None:
        """Without a `loss`, it follows the gradients that `learn` has added."""
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_share
        if loss is not None:
            loss.backward()
        self._update()

    def _update(self) -> None:
        if (team := at_work()).size > 1:
            own = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._parameters]
            parts = team.summed(torch.cat([each.flatten() for each in own])).split(
                [each.numel() for each in own]
            )
            for parameter, gradient, part in zip(self._parameters, own, parts, strict=True):
                parameter.grad = gradient.copy_(part.view_as(gradient))
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.steps += 1

    def consider(self, score: Score, model: nn.Module | None = None) -> None:
        """`score` is that of `model`, or of the student. Weights that are not finite can be right by luck."""
        if math.isfinite(score.logit_error) and score.rank > self.best.rank:
            self.best, self._best_weights = score, copy.deepcopy((model or self.student).state_dict())

    def end_on_best(self) -> None:
        self._optimiser.zero_grad()
        self.student.requires_grad_().load_state_dict(self._best_weights)

    def state(self) -> dict[str, Tensor]:
        counters = torch.tensor([self.steps, self.images_seen, self.done], dtype=torch.float64)
        parts = {"best": self._best_weights, "score": self.best.as_tensors(), "run": {"counters": counters}}
        if self.done < 1:
            parts["now"] = self.student.state_dict()
            parts |= {f"adam{index}": each for index, each in self._optimiser.state_dict()["state"].items()}
        return {f"{part}/{name}": each for part, tensors in parts.items() for name, each in tensors.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        parts: dict[str, dict[str, Tensor]] = {}
        for key, tensor in state.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = tensor
        steps, images_seen, self.done = parts["run"]["counters"].tolist()
        self.steps, self.images_seen = int(steps), int(images_seen)
        self.best, self._best_weights = Score.from_tensors(parts["score"]), parts["best"]
        if self.done < 1:
            self.student.load_state_dict(parts["now"])
            moments = {
                int(part.removeprefix("adam")): parts[part] for part in parts if part.startswith("adam")
            }
            self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": moments})


def _magnitude(parameter: Tensor) -> float:
    # The floor lets a tensor of zeros move too.
    return max(float(parameter.detach().norm()) / math.sqrt(parameter.numel()), 1e-3)
