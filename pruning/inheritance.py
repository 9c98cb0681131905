"""The transfer of a finetuning's weight update to the model of another plan, as in task arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vitprune.pruning.width.channels import Kept, Side

# Those of a weight's first two axes.
SIDES: tuple[Side, ...] = ("out", "in")


@dataclass(frozen=True)
class Update:
    """The change of each parameter of a model with the channels `kept`."""

    changes: Mapping[str, Tensor]
    kept: Kept

    @classmethod
    def between(cls, before: Mapping[str, Tensor], model: nn.Module, kept: Kept) -> "Update":
        return cls({key: after.detach() - before[key] for key, after in model.named_parameters()}, kept)

    @torch.no_grad()
    def add_to(self, model: nn.Module, kept: Kept) -> None:
        """Adds the change of each layer and channel that both models have."""
        for key, parameter in model.named_parameters():
            if (change := self.changes.get(key)) is None:
                continue
            name = getattr(model.get_submodule(key.rpartition(".")[0]), "dense_name", "")
            for axis, side in enumerate(SIDES[: change.ndim]):
                change = _realigned(change, axis, self.kept.get((name, side)), kept.get((name, side)))
            if change.shape == parameter.shape:
                parameter.add_(change)


def _realigned(change: Tensor, axis: int, before: Tensor | None, after: Tensor | None) -> Tensor:
    """The change for the channels `after`, with zeros for those that it lacks. No mask means all."""
    if before is not None and change.shape[axis] == before.sum():
        whole = change.new_zeros(*change.shape[:axis], len(before), *change.shape[axis + 1 :])
        change = whole.index_copy(axis, before.nonzero()[:, 0].to(change.device), change)
    if after is not None and change.shape[axis] == len(after):
        change = change.index_select(axis, after.nonzero()[:, 0].to(change.device))
    return change
