"""Groups of coupled channels, as Torch-Pruning's dependency graph finds them."""

import math
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn

from vitprune.core.copying import copy_module
from vitprune.core.errors import InputError, failing_layer, first_line
from vitprune.core.layout import KEPT_SHARES, GroupKind
from vitprune.pruning.families.widths import Site
from vitprune.pruning.layers import BATCH_NORMS, CONVOLUTIONS, LAYERS, marked
from vitprune.pruning.width.channels import PRUNABLE, Member, kept_channels, without_channels

# The multiple that a width is rounded to, for groups of at least so many channels.
MULTIPLES = ((64, 16), (32, 8), (16, 4), (0, 1))


@dataclass(frozen=True)
class Group:
    """Coupled channels, which go in `units`: channels or heads. The layer `name` has `outputs` in all."""

    name: str
    kind: GroupKind
    units: int
    outputs: int
    members: tuple[Member, ...]
    block: int | None = None

    @property
    def unit_counts(self) -> tuple[int, ...]:
        """The units that stay at each of `KEPT_SHARES`."""
        least = 0 if self.kind == "heads" else self.units
        multiple = next(each for size, each in MULTIPLES if least >= size)
        rounded = (max(round(share * self.units / multiple), 1) * multiple for share in KEPT_SHARES[1:])
        return (self.units, *(min(count, self.units) for count in rounded))

    def width(self, units: int) -> int:
        return units * self.outputs // self.units


def find_groups(
    model: nn.Module, example: Tensor, layers: Sequence[str], sites: Sequence[Site] = ()
) -> list[Group]:
    """The groups that one of `layers` writes, in that order, with one for each of a transformer's sites."""
    traced = copy_module(model).requires_grad_()
    names = {part: name for name, part in (*traced.named_modules(), *traced.named_parameters())}
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            graph = torch_pruning.DependencyGraph().build_dependency(traced, example, _all_outputs)
            found = list(graph.get_all_groups(root_module_types=LAYERS))
    # Torch-Pruning fails in no one way on an operation that it does not know.
    except Exception as error:
        raise InputError(
            f"The model cannot be traced: Torch-Pruning fails at {failing_layer(error, traced)}: "
            f"{first_line(error)}. Rewrite that layer, or give --levers bits."
        ) from error
    groups = {each.name: each for each in (_group(graph, one, names, layers[:-1]) for one in found) if each}
    if sites and layers[0] in groups:
        groups[layers[0]] = replace(groups[layers[0]], kind="embedding")
    for site in sites:
        if site.heads:
            groups[site.layers[0]] = _heads(model, site)
    groups = {each.name: each for each in _those_that_run(model, example, list(groups.values()))}
    for site in sites:
        if site.layers[0] in groups and (site.heads or site.kind == "ffn"):
            groups[site.layers[0]] = replace(groups[site.layers[0]], kind=site.kind, block=site.block)
        else:
            whole = whole_site(model, site)
            groups.setdefault(whole.name, whole)
    return sorted(groups.values(), key=lambda each: layers.index(each.name))


def _all_outputs(model: nn.Module, example: Tensor) -> Any:
    """The outputs, with those of any auxiliary head that runs only in training."""
    # Norms and dropout stay in eval mode, so no statistics change.
    for module in model.modules():
        module.training = any(module.children()) and not isinstance(module, BATCH_NORMS)
    # In training, a module may need labels or a larger image.
    with suppress(Exception):
        if not isinstance(outputs := model(example), Tensor):
            return outputs
    model.eval()
    return model(example)


def _heads(model: nn.Module, site: Site) -> Group:
    qkv, projection = site.layers
    width = marked(model)[projection].in_features
    heads = torch.arange(width) * site.heads // width
    members = Member(qkv, "out", heads.repeat(3)), Member(projection, "in", heads)
    return Group(qkv, "heads", site.heads, 3 * width, members)


def whole_site(model: nn.Module, site: Site) -> Group:
    """A group of one unit, for a site that can be removed but has no channels to prune."""
    layers, (*writers, reader) = marked(model), site.layers
    members = [Member(name, "out", torch.zeros(layers[name].out_features).long()) for name in writers]
    members.append(Member(reader, "in", torch.zeros(layers[reader].in_features).long()))
    name = writers[0] if site.kind == "ffn" else reader
    return Group(name, site.kind, 1, layers[name].out_features, tuple(members), site.block)


def _group(graph: Any, found: Any, names: dict[Any, str], owners: Sequence[str]) -> Group | None:
    channels = len(found[0].idxs)
    items = [item for item in found if item.dep.target.module in names]
    writers = {
        names[each.dep.target.module] for each in items if graph.is_out_channel_pruning_fn(each.dep.handler)
    }
    name = next((each for each in owners if each in writers), None)
    parts = [item.dep.target.module for item in items]
    if name is None or not all(_can_prune(part, channels) for part in parts):
        return None
    # A GroupNorm must lose equally many channels in each of its own groups.
    units = channels // math.lcm(*(part.num_groups for part in parts if isinstance(part, nn.GroupNorm)))
    members = []
    for item, part in zip(items, parts, strict=True):
        is_output = graph.is_out_channel_pruning_fn(item.dep.handler)
        if (_is_depthwise(part) and not is_output) or (isinstance(part, nn.PReLU) and len(part.weight) == 1):
            continue
        is_bare = isinstance(part, nn.Parameter)
        axis = item.dep.target.pruning_dim if is_bare else int(not is_output)
        weight = part if is_bare else next(iter(part.state_dict().values()), None)
        # Some channels may feed no part of this member, as where outputs are split into queries and keys.
        if weight is None or max(item.idxs) >= weight.shape[axis] or len(set(item.root_idxs)) < channels:
            return None
        unit_of = torch.full((weight.shape[axis],), -1)
        unit_of[item.idxs] = torch.tensor(item.root_idxs) % units
        if isinstance(part, nn.LayerNorm):
            members += [Member(f"{names[part]}.{key}", 0, unit_of) for key in part.state_dict()]
        else:
            members.append(Member(names[part], axis if is_bare else "out" if is_output else "in", unit_of))
    return Group(name, "channels", units, channels, tuple(members))


def _is_depthwise(part: Any) -> bool:
    return isinstance(part, CONVOLUTIONS) and 1 < part.groups == part.in_channels == part.out_channels


def _can_prune(part: Any, channels: int) -> bool:
    if isinstance(part, CONVOLUTIONS):
        return part.groups == 1 or _is_depthwise(part)
    if isinstance(part, nn.LayerNorm):
        return len(part.normalized_shape) == 1
    if isinstance(part, nn.GroupNorm):
        return part.num_channels == channels
    return isinstance(part, (nn.Parameter, *PRUNABLE))


@torch.no_grad()
def _those_that_run(model: nn.Module, example: Tensor, groups: list[Group]) -> list[Group]:
    """A model may have a width written into its code, where no graph shows it."""
    expected = model(example).shape

    def runs(some: Collection[Group]) -> bool:
        kept = kept_channels((group.members, torch.arange(group.unit_counts[-1])) for group in some)
        try:
            return bool(without_channels(model, kept)(example).shape == expected)
        except (RuntimeError, AssertionError, IndexError, ValueError):
            return False

    if runs(groups):
        return groups
    usable: list[Group] = []
    for group in groups:
        usable += [group] if runs([*usable, group]) else []
    return usable
