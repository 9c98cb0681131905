"""Inputs of any shape, for a user's own module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from vitprune.core.card import TaskName
from vitprune.core.errors import InputError
from vitprune.data.images import Example
from vitprune.data.labels import LabelFormat


class TensorSet(Dataset[tuple[Tensor, Any]]):
    """Ready tensors of one `shape`, each with its label as `LabelFormat.encode` gives it."""

    def __init__(
        self, examples: Sequence[Example], shape: tuple[int, ...], label_format: LabelFormat
    ) -> None:
        self._examples, self._shape = examples, shape
        self.labels: list[Any] = label_format.encode([example.class_id for example in examples])

    def at(self, image_size: int | None) -> "TensorSet":
        """No plan resizes such inputs."""
        return self

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, size: int) -> Tensor:
        return torch.stack([self[index % len(self)][0] for index in range(size)])

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        values = read_tensor(self._examples[index])
        if tuple(values.shape) != self._shape:
            raise InputError(
                f"The data has the shapes {self._shape} and {tuple(values.shape)}. Give all one shape."
            )
        return values, self.labels[index]


@torch.no_grad()
def check_module(model: nn.Module, example: Tensor, task: TaskName) -> int:
    """The number of a module's outputs. Tied weights, and probabilities for logits, are refused."""
    names: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (first := names.setdefault(parameter, name)) != name:
            raise InputError(f"{first} and {name} are one tensor. Give each layer weights of its own.")
    outputs = model(example)
    if not isinstance(outputs, Tensor) or outputs.ndim not in (1, 2) or len(outputs) != len(example):
        raise InputError("The model must return one tensor of logits, shaped (inputs, classes).")
    rows = outputs.reshape(len(outputs), -1)
    is_normalised = rows.shape[1] == 1 or (rows.sum(dim=1) - 1).abs().max() < 1e-4
    if 0 <= rows.min() <= rows.max() <= 1 and (
        task == "multi-label" or (task == "classify" and is_normalised)
    ):
        raise InputError("The model seems to return probabilities. Leave out its last Sigmoid or Softmax.")
    return rows.shape[1]


def read_tensor(example: Example) -> Tensor:
    values = example.read()
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        raise InputError(
            "A module of your own needs float tensors. Give a Dataset of those, or pass transform."
        )
    if not values.isfinite().all():
        raise InputError("The data has a value that is not finite. Fill or drop the missing values.")
    return values.float()
