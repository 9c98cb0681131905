"""Cutting channels out of a model's tensors."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vitprune.pruning.families.widths import settle_widths
from vitprune.pruning.width.layers import BATCH_NORMS, CONVOLUTIONS

Side = Literal["in", "out"]


@dataclass(frozen=True, eq=False)
class Member:
    """One side of a module, or a bare parameter's `axis`. Each channel has its group's unit, or -1."""

    name: str
    side: Side
    unit_of: Tensor
    axis: int = 0


# A group's members, and the units that stay.
Cut = tuple[Sequence[Member], Tensor]


def kept_channels(cuts: Iterable[Cut]) -> dict[tuple[str, Side], Tensor]:
    """As masks. A layer after a concatenation belongs to several groups."""
    kept: dict[tuple[str, Side], Tensor] = {}
    for members, units in cuts:
        for member in members:
            stays = (member.unit_of < 0) | torch.isin(member.unit_of, units)
            kept[member.name, member.side] = stays & kept.get((member.name, member.side), stays)
    return kept


def narrowed(model: nn.Module, cuts: Sequence[Cut]) -> nn.Module:
    """A copy."""
    weights, modules = model.state_dict(), dict(model.named_modules())
    axes = {member.name: member.axis for members, _ in cuts for member in members}
    for (name, side), stays in kept_channels(cuts).items():
        keys, axis = [name], axes[name]
        if name in modules:
            own = [key for key, each in modules[name].state_dict().items() if each.ndim and "." not in key]
            keys, axis = (
                [f"{name}.{key}" for key in (own if side == "out" else ["weight"])],
                int(side == "in"),
            )
        for key in keys:
            weights[key] = weights[key].index_select(axis, stays.nonzero()[:, 0].to(weights[key].device))
    smaller = copy.deepcopy(model)
    shrink_to(smaller, weights)
    smaller.load_state_dict(weights)
    return smaller


def shrink_to(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Gives each tensor the shape that it has in `weights`, if that is smaller, and leaves it unset."""
    for key, old in model.state_dict().items():
        shape = weights.get(key, old).shape
        if shape != old.shape and len(shape) == old.ndim and all(map(int.__le__, shape, old.shape)):
            owner, _, name = key.rpartition(".")
            module, blank = model.get_submodule(owner), old.new_zeros(shape)
            before = getattr(module, name)
            is_parameter = isinstance(before, nn.Parameter)
            setattr(module, name, nn.Parameter(blank, before.requires_grad) if is_parameter else blank)
            _settle(module)
    settle_widths(model)


def _settle(module: Any) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, CONVOLUTIONS):
        module.out_channels = len(module.weight)
        module.groups = 1 if module.groups == 1 else module.out_channels
        module.in_channels = module.groups * module.weight.shape[1]
    elif isinstance(module, BATCH_NORMS):
        module.num_features = min(len(each) for each in module.state_dict().values() if each.ndim)
    elif isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(module.weight.shape)
