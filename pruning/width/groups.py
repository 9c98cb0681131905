"""The channels that must go together, as Torch-Pruning's dependency graph finds them."""

import copy
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn

from vitprune.core.errors import InputError, failing_layer, first_line
from vitprune.core.joint import KEPT_SHARES, GroupKind
from vitprune.pruning.families.widths import width_sites
from vitprune.pruning.width.layers import BATCH_NORMS, CONVOLUTIONS, LAYERS
from vitprune.pruning.width.narrow import Member, narrowed

# What a kernel's vectors hold, for groups of at least so many channels.
MULTIPLES = ((64, 16), (32, 8), (16, 4), (0, 1))


@dataclass(frozen=True)
class Group:
    """`units` go one at a time: channels, or heads. The layer `name` has `outputs` in all."""

    name: str
    kind: GroupKind
    units: int
    outputs: int
    members: tuple[Member, ...]
    block: int | None = None

    @property
    def unit_counts(self) -> tuple[int, ...]:
        """At each of `KEPT_SHARES`."""
        least = 0 if self.kind == "heads" else self.units
        multiple = next(each for size, each in MULTIPLES if least >= size)
        rounded = (max(round(share * self.units / multiple), 1) * multiple for share in KEPT_SHARES[1:])
        return (self.units, *(min(count, self.units) for count in rounded))

    def width(self, units: int) -> int:
        return units * self.outputs // self.units


def find_groups(model: nn.Module, example: Tensor, layers: Sequence[str]) -> list[Group]:
    """Those that one of `layers` writes, in that order, and that the model still runs without."""
    traced = copy.deepcopy(model).requires_grad_()
    names = {part: name for name, part in (*traced.named_modules(), *traced.named_parameters())}
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            graph = torch_pruning.DependencyGraph().build_dependency(traced, example_inputs=example)
            found = list(graph.get_all_groups(root_module_types=LAYERS))
    # Torch-Pruning fails in no one way on an operation that it does not know.
    except Exception as error:
        raise InputError(
            f"The model cannot be traced: Torch-Pruning fails at {failing_layer(error, traced)}: "
            f"{first_line(error)}. Rewrite that layer, or give --levers bits."
        ) from error
    groups = [_group(graph, each, names, traced, layers[:-1]) for each in found]
    return _those_that_run(
        model, example, sorted(filter(None, groups), key=lambda each: layers.index(each.name))
    )


def _group(
    graph: Any, found: Any, names: dict[Any, str], model: nn.Module, owners: Sequence[str]
) -> Group | None:
    units, members, sites = len(found[0].idxs), [], width_sites(model)
    items = [item for item in found if item.dep.target.module in names]
    writers = {
        names[each.dep.target.module] for each in items if graph.is_out_channel_pruning_fn(each.dep.handler)
    }
    name = next((each for each in owners if each in writers), None)
    if name is None or not all(_can_narrow(item.dep.target.module) for item in items):
        return None
    site = sites.get(name)
    if site and site.kind == "heads":
        heads = torch.arange(units // 3) * site.units // (units // 3)
        members = [Member(name, "out", heads.repeat(3)), Member(site.reader, "in", heads)]
        return Group(name, "heads", site.units, units, tuple(members), site.block)
    for item in items:
        part, is_output = item.dep.target.module, graph.is_out_channel_pruning_fn(item.dep.handler)
        # Some channels feed no part of this member, as where outputs are split into queries and keys.
        if set(item.root_idxs) != set(range(units)):
            return None
        if _is_depthwise(part) and not is_output:
            continue
        axis = item.dep.target.pruning_dim if isinstance(part, nn.Parameter) else int(not is_output)
        weight = part if isinstance(part, nn.Parameter) else next(iter(part.state_dict().values()), None)
        if weight is None or max(item.idxs) >= weight.shape[axis]:
            return None
        unit_of = torch.full((weight.shape[axis],), -1)
        unit_of[item.idxs] = torch.tensor(item.root_idxs)
        members.append(Member(names[part], "out" if is_output else "in", unit_of, axis))
    group = Group(name, "channels", units, units, tuple(members))
    return replace(group, kind=site.kind, block=site.block) if site else group


def _is_depthwise(part: Any) -> bool:
    return isinstance(part, CONVOLUTIONS) and 1 < part.groups == part.in_channels == part.out_channels


def _can_narrow(part: Any) -> bool:
    if isinstance(part, CONVOLUTIONS):
        return part.groups == 1 or _is_depthwise(part)
    if isinstance(part, nn.LayerNorm):
        return len(part.normalized_shape) == 1
    return isinstance(part, (nn.Parameter, nn.Linear, *BATCH_NORMS))


@torch.no_grad()
def _those_that_run(model: nn.Module, example: Tensor, groups: list[Group]) -> list[Group]:
    """A model may have a width written into its code, where no graph shows it."""
    expected = model(example).shape

    def runs(some: Collection[Group]) -> bool:
        try:
            cuts = [(group.members, torch.arange(group.unit_counts[-1])) for group in some]
            return bool(narrowed(model, cuts)(example).shape == expected)
        except (RuntimeError, AssertionError, IndexError, ValueError):
            return False

    if runs(groups):
        return groups
    kept: list[Group] = []
    for group in groups:
        kept += [group] if runs([*kept, group]) else []
    return kept
