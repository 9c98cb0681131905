"""Inputs of any shape, for a model that is not timm's."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from vitprune.core.errors import InputError
from vitprune.inputs.images import NO_LABEL, Example


class TensorSet(Dataset[tuple[Tensor, int]]):
    """Ready tensors of one `shape`, each with the index of its class in `class_ids`, or `NO_LABEL`."""

    def __init__(self, examples: Sequence[Example], shape: tuple[int, ...], class_ids: Sequence[str]) -> None:
        self._examples, self._shape = examples, shape
        index_of: dict[str | None, int] = {name: index for index, name in enumerate(class_ids)}
        self.labels = [index_of.get(example.class_id, NO_LABEL) for example in examples]

    def at(self, image_size: int | None) -> "TensorSet":
        """No plan resizes such inputs."""
        return self

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, size: int) -> Tensor:
        return torch.stack([self[index % len(self)][0] for index in range(size)])

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        values = read_tensor(self._examples[index])
        if tuple(values.shape) != self._shape:
            raise InputError(
                f"The data has the shapes {self._shape} and {tuple(values.shape)}. Give all one shape."
            )
        return values, self.labels[index]


@torch.no_grad()
def check_classifier(model: nn.Module, example: Tensor, classes: int) -> None:
    """Refuses a module that ties weights, or whose outputs are not the logits of so many classes."""
    names: dict[nn.Parameter, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (first := names.setdefault(parameter, name)) != name:
            raise InputError(f"{first} and {name} are one tensor. Give each layer weights of its own.")
    outputs = model(example)
    if not isinstance(outputs, Tensor) or outputs.ndim not in (1, 2) or len(outputs) != len(example):
        raise InputError("The model must return one tensor of logits, shaped (inputs, classes).")
    rows = outputs.reshape(len(outputs), -1)
    if 0 <= rows.min() <= rows.max() <= 1 and (
        rows.shape[1] == 1 or (rows.sum(dim=1) - 1).abs().max() < 1e-4
    ):
        raise InputError("The model seems to return probabilities. Leave out its last Sigmoid or Softmax.")
    if classes > max(outputs[0].numel(), 2):
        raise InputError(f"The data has {classes} classes, and the model gives {outputs[0].numel()} logits.")


def read_tensor(example: Example) -> Tensor:
    values = example.read()
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        raise InputError(
            "A model that is not timm's needs float tensors. Give a Dataset of those, or pass transform."
        )
    if not values.isfinite().all():
        raise InputError("The data has a value that is not finite. Fill or drop the missing values.")
    return values.float()
