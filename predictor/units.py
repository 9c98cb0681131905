"""The units that an episode decides on, and their options. A plan is a *row*, with one option for each unit.

In ViTPrune-v0 a unit is a site, which is kept or removed. In JointCompress-v0 it is a layer, which gets a
level for the group of channels that it writes, and a precision.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitprune.core.layout import REMOVED
from vitprune.core.plan import PRECISIONS, Floats, Masks, Plan, Precision
from vitprune.core.profile import Profile

# Plans as whole numbers. The last axis runs over the units.
Rows = NDArray[Any]
EVERY_LEVER = ("depth", "width", "bits")
INT8 = PRECISIONS.index("int8")


class Shapes(NamedTuple):
    """What is left of the model under an array of plans. All that the predictors read is here.

    Attributes:
        levels: Each group's level.
        inputs: The share of each layer's inputs that stays. `outputs` is the same for its outputs.
        precisions: Each layer's place in `PRECISIONS`.
        runs: Whether each layer still runs.
        last_attention: The last block that keeps its attention layer, or -1 if none does.
    """

    levels: Rows
    inputs: Floats
    outputs: Floats
    precisions: Rows
    runs: Masks
    last_attention: Rows


class Units(ABC):
    """A profile's units, with the options that some levers give them.

    Attributes:
        evaluations_per_round: The proposals that a search really evaluates between two refits.
        pinned: A precision that every layer has, if it has a kernel for it.
        effective: For each unit and each action, the option that takes effect. So no action is illegal.
    """

    action_count: ClassVar[int]
    evaluations_per_round: ClassVar[int]

    def __init__(
        self, profile: Profile, levers: Collection[str] = EVERY_LEVER, pinned: Precision | None = None
    ) -> None:
        self.profile, self.levers, self.pinned = profile, levers, pinned if "bits" in levers else None
        groups, layers = profile.groups, profile.layers
        widths = np.array([(*group.widths, 0) for group in groups]).reshape(len(groups), REMOVED + 1)
        self.kept = widths / widths[:, :1]
        self._reads, self._writes = (np.zeros((len(groups), len(layers))) for _ in range(2))
        places = {group.name: place for place, group in enumerate(groups)}
        for index, layer in enumerate(layers):
            for shares, table in ((layer.reads, self._reads), (layer.writes, self._writes)):
                table[[places[name] for name in shares], index] = list(shares.values())
        ffns = {group.name for group in groups if group.kind == "ffn"}
        # Without its GELU, an FFN is one square layer in its first layer's place.
        self._fused_share = np.array([(each.name in ffns) * each.inputs / each.outputs for each in layers])
        self._attention = [place for place, group in enumerate(groups) if group.kind == "heads"]
        self._attention_blocks = np.array([groups[place].block for place in self._attention], dtype=int)
        self._last_fixed = max(set(range(max(profile.depth, 1))) - set(self._attention_blocks), default=-1)
        self.effective = self._effective_options()

    @abstractmethod
    def shapes(self, rows: Rows) -> Shapes:
        """Returns what these rows leave of the model."""

    @abstractmethod
    def encode(self, plan: Plan) -> Rows:
        """Returns a plan's row."""

    @abstractmethod
    def decode(self, row: Rows) -> Plan:
        """Returns a row's plan, under the profile's setting."""

    @property
    @abstractmethod
    def starts(self) -> Rows:
        """The uncut model at each precision that the units offer."""

    @abstractmethod
    def _effective_options(self) -> Rows: ...

    def __len__(self) -> int:
        return len(self.effective)

    @property
    def dense(self) -> Rows:
        """The row of the dense model, but for a precision that is pinned."""
        return self.effective[:, 0].copy()

    @property
    def deepest(self) -> Rows:
        """The model with every unit cut as far as it goes, at each precision."""
        return np.unique(self.effective[:, -max(self.action_count // (REMOVED + 1), 1) :].T, axis=0)

    def restricted(self, levers: Collection[str], pinned: Precision | None = None) -> "Units":
        """Returns the units with only those of their levers, and at a `pinned` precision."""
        kept = [each for each in self.levers if each in levers or (pinned and each == "bits")]
        return type(self)(self.profile, kept, pinned)

    def legal(self, actions: Rows) -> Rows:
        return self.effective[np.arange(len(self)), np.asarray(actions, dtype=int)]

    def options(self, unit: int) -> Rows:
        return np.unique(self.effective[unit])

    def neighbours(self, row: Rows) -> Rows:
        """Returns every row that differs from this one in one unit at most."""
        units, options = self._moves
        rows = np.tile(row, (len(units), 1))
        rows[np.arange(len(units)), units] = options
        return rows

    def shapes_of(self, plans: Sequence[Plan]) -> Shapes:
        """Returns what any plans leave of the model, be they rows of these units or not."""
        levels, precisions = zip(*map(self._levels_and_precisions, plans), strict=True)
        return self._shapes(np.array(levels), np.array(precisions))

    @cached_property
    def _moves(self) -> Rows:
        return np.array([(unit, each) for unit in range(len(self)) for each in self.options(unit)]).T

    def _shapes(self, levels: Rows, precisions: Rows) -> Shapes:
        dropped = 1 - self.kept[np.arange(len(self.kept)), levels]
        inputs, outputs = (np.maximum(1 - dropped @ side, 0) for side in (self._reads, self._writes))
        outputs = np.where(outputs < 1e-9, inputs * self._fused_share, outputs)
        blocks = np.where(levels[..., self._attention] < REMOVED, self._attention_blocks, -1)
        last = blocks.max(axis=-1, initial=self._last_fixed)
        return Shapes(levels, inputs, outputs, precisions, (inputs > 1e-9) & (outputs > 1e-9), last)

    def _levels_and_precisions(self, plan: Plan) -> tuple[Rows, Rows]:
        """A width that no level gives counts as the nearest one."""
        levels = np.zeros(len(self.kept), dtype=int)
        for place, group in enumerate(self.profile.groups):
            if group.is_removed_by(plan):
                levels[place] = REMOVED
            elif width := (plan.widths or {}).get(group.name):
                levels[place] = np.abs(np.subtract(group.widths, width)).argmin()
        precisions = (plan.precision_of(each.name, each.is_convolution) for each in self.profile.layers)
        return levels, np.array(list(map(PRECISIONS.index, precisions)))


class Sites(Units):
    """The units of ViTPrune-v0. The option 1 removes a site, so a row is a mask.

    A pinned precision enters the predictions, but a row's plan is in float, as it is scored in a search.
    """

    action_count, evaluations_per_round = 2, 3

    def shapes(self, rows: Rows) -> Shapes:
        return self._shapes(REMOVED * np.asarray(rows, dtype=int), self._precisions)

    def encode(self, plan: Plan) -> Rows:
        return plan.mask(len(self) // 2)

    def decode(self, row: Rows) -> Plan:
        return self.profile.setting.with_sites(row)

    @property
    def starts(self) -> Rows:
        return self.dense[None]

    @cached_property
    def _precisions(self) -> Rows:
        return self._levels_and_precisions(Plan(linear_precision=self.pinned))[1]

    def _effective_options(self) -> Rows:
        return np.tile([False, "depth" in self.levers], (len(self.kept), 1))


class Layers(Units):
    """The units of JointCompress-v0. An option is a level times the number of precisions, plus a precision.

    Only the first layer of a group sets its level. A precision without a kernel means float32.
    """

    action_count, evaluations_per_round = (REMOVED + 1) * len(PRECISIONS), 1

    @cached_property
    def owners(self) -> Rows:
        """The layer that sets each group's level."""
        names = [layer.name for layer in self.profile.layers]
        return np.array([names.index(group.name) for group in self.profile.groups], dtype=int)

    def shapes(self, rows: Rows) -> Shapes:
        return self._shapes(rows[..., self.owners] // len(PRECISIONS), rows % len(PRECISIONS))

    def encode(self, plan: Plan) -> Rows:
        levels, row = self._levels_and_precisions(plan)
        row[self.owners] += action(levels, 0)
        return row

    def decode(self, row: Rows) -> Plan:
        profile, shapes = self.profile, self.shapes(row)
        levels = list(zip(profile.groups, shapes.levels, strict=True))
        removed = [(group.kind, group.block or 0) for group, level in levels if level == REMOVED]
        layers = zip(profile.layers, shapes.precisions, shapes.runs, strict=True)
        return replace(
            profile.setting,
            attention=tuple(block for kind, block in removed if kind == "heads"),
            gelu=tuple(block for kind, block in removed if kind == "ffn"),
            widths={group.name: group.widths[level] for group, level in levels if 0 < level < REMOVED},
            precisions={layer.name: PRECISIONS[precision] for layer, precision, runs in layers if runs},
            importance=profile.importance,
        )

    @property
    def starts(self) -> Rows:
        return np.unique(self.effective[:, : len(PRECISIONS)].T, axis=0)

    def _effective_options(self) -> Rows:
        layers = self.profile.layers
        levels = np.zeros((len(layers), REMOVED + 1), dtype=int)
        for group, owner in zip(self.profile.groups, self.owners, strict=True):
            if "width" in self.levers:
                levels[owner] = [group.widths.index(width) for width in (*group.widths, group.widths[-1])]
            if "depth" in self.levers and group.block is not None:
                levels[owner, REMOVED] = REMOVED
        asked = [self.pinned or (each if "bits" in self.levers else "float32") for each in PRECISIONS]
        precisions = [[PRECISIONS.index(each) * (each in layer.errors) for each in asked] for layer in layers]
        return action(levels[:, :, None], np.array(precisions)[:, None]).reshape(len(layers), -1)


def action(level: Rows | int, precision: Rows | int) -> Rows:
    """Returns the action of JointCompress-v0 that asks for a level and a precision."""
    return np.asarray(level * len(PRECISIONS) + precision)
