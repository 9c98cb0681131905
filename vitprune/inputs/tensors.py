"""Inputs of any shape, for a model that is not timm's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from vitprune.core.errors import InputError
from vitprune.inputs.images import NO_LABEL, Example


class TensorSet(Dataset[tuple[Tensor, int]]):
    """Ready tensors of one `shape`, each with the index of its class in `class_ids`, or `NO_LABEL`."""

    def __init__(self, examples: Sequence[Example], shape: tuple[int, ...], class_ids: Sequence[str]) -> None:
        self._examples, self._shape = examples, shape
        self._index_of: dict[str | None, int] = {name: index for index, name in enumerate(class_ids)}

    def at(self, image_size: int | None) -> "TensorSet":
        """No plan resizes such inputs."""
        return self

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, size: int) -> Tensor:
        return torch.stack([self[index % len(self)][0] for index in range(size)])

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        example = self._examples[index]
        values = read_tensor(example)
        if tuple(values.shape) != self._shape:
            raise InputError(
                f"The data has the shapes {self._shape} and {tuple(values.shape)}. Give all one shape."
            )
        return values, self._index_of.get(example.class_id, NO_LABEL)


def read_tensor(example: Example) -> Tensor:
    values = example.read()
    if not (isinstance(values, Tensor) and values.is_floating_point()):
        raise InputError(
            "A model that is not timm's needs float tensors. Give a Dataset of those, or pass transform."
        )
    if not values.isfinite().all():
        raise InputError("The data has a value that is not finite. Fill or drop the missing values.")
    return values.float()
