"""Removal of channels from a model's layers, by Torch-Pruning's pruning functions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch_pruning import ops
from torch_pruning.pruner.function import PrunerBox

from vitprune.core.copying import copy_module
from vitprune.pruning.families.widths import update_sizes
from vitprune.pruning.layers import BATCH_NORMS, LAYERS

PRUNABLE = (*LAYERS, *BATCH_NORMS, nn.GroupNorm, nn.PReLU)

# A module's inputs or outputs, or an axis of any other tensor.
Side = Literal["in", "out"] | int
# For each pruned side of a module or a tensor, a mask of the channels that stay.
Kept = Mapping[tuple[str, Side], Tensor]


@dataclass(frozen=True, eq=False)
class Member:
    """One side of a module or a tensor in a group. `unit_of` has each channel's unit in the group, or -1."""

    name: str
    side: Side
    unit_of: Tensor


def kept_channels(groups: Iterable[tuple[Sequence[Member], Tensor]]) -> Kept:
    """The masks, given each group's members and its kept units. A layer may belong to several groups."""
    kept: dict[tuple[str, Side], Tensor] = {}
    for members, units in groups:
        for member in members:
            stays = (member.unit_of < 0) | torch.isin(member.unit_of, units)
            kept[member.name, member.side] = stays & kept.get((member.name, member.side), stays)
    return kept


def without_channels(model: nn.Module, kept: Kept) -> nn.Module:
    """A copy with only the kept channels."""
    model = copy_module(model)
    for (name, side), stays in kept.items():
        if isinstance(side, int):
            _slice(model, name, side, stays)
        else:
            layer = model.get_submodule(name)
            functions = PrunerBox[ops.module2type(layer)]
            prune = functions.prune_out_channels if side == "out" else functions.prune_in_channels
            prune(layer, (~stays).nonzero()[:, 0].tolist())
    update_sizes(model)
    return model


def shaped_like(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A copy whose layers have the widths that `weights` has, ready to load them."""
    kept: dict[tuple[str, Side], Tensor] = {}
    for key, tensor in model.state_dict().items():
        owner = key.rpartition(".")[0]
        is_layer = isinstance(model.get_submodule(owner), PRUNABLE)
        for axis, (size, stored) in enumerate(
            zip(tensor.shape, weights.get(key, tensor).shape, strict=False)
        ):
            if 0 < stored < size:
                side: Side = "in" if axis else "out"
                kept[(owner, side) if is_layer else (key, axis)] = torch.arange(size) < stored
    return without_channels(model, kept)


def _slice(model: nn.Module, key: str, axis: int, stays: Tensor) -> None:
    """For bare parameters, and for a LayerNorm's, which Torch-Pruning may reorder when few channels stay."""
    owner, _, name = key.rpartition(".")
    module: Any = model.get_submodule(owner)
    before = getattr(module, name)
    after = before.detach().index_select(axis, stays.nonzero()[:, 0].to(before.device))
    setattr(module, name, nn.Parameter(after) if isinstance(before, nn.Parameter) else after)
    if isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(after.shape)
