"""A student in training: its optimiser, its best weights so far, and how far it has come."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from vitprune.pruning.families import adapt
from vitprune.pruning.score import Score


class Training:
    """`done` is the share of the schedule that is behind it."""

    def __init__(self, student: nn.Module, before: Score, relative_rate: float) -> None:
        self.student, self.best = student, before
        self.steps, self.images_seen, self.done = 0, 0, 0.0
        self._best_weights: Mapping[str, Tensor] = copy.deepcopy(student.state_dict())
        self._parameters = adapt(student).unfreeze_body()
        self._rates = [relative_rate * _magnitude(parameter) for parameter in self._parameters]
        groups = [{"params": [parameter]} for parameter in self._parameters]
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

    def step(self, loss: Tensor, rate_share: float) -> None:
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_share
        self._optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimiser.step()
        self.steps += 1

    def consider(self, score: Score) -> None:
        """`score` is that of the present weights. Weights that are not finite can be right by luck."""
        if math.isfinite(score.logit_error) and score.rank > self.best.rank:
            self.best, self._best_weights = score, copy.deepcopy(self.student.state_dict())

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
