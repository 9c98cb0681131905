"""The plans of JointCompress-v0 as arrays, with one action for each layer."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitprune.core.joint import KEPT_SHARES, JointProfile
from vitprune.core.plan import PRECISIONS, Floats, Masks, Plan, Precision

# The last axis runs over the layers. An action is a level times `len(PRECISIONS)`, plus a precision.
Choices = NDArray[np.int64]

REMOVED = len(KEPT_SHARES)
ACTIONS = (REMOVED + 1) * len(PRECISIONS)
EVERY_LEVER = ("depth", "width", "bits")


class Shapes(NamedTuple):
    """For each layer: the shares of its channels that are left, its precision, and whether it runs."""

    inputs: Floats
    outputs: Floats
    precisions: Choices
    runs: Masks


def action(level: Choices | int, precision: Choices | int) -> Choices:
    return np.asarray(level * len(PRECISIONS) + precision)


class LayerActions:
    """Each layer's actions. None is illegal: `effective[layer, action]` is the one that takes effect.

    Only the first layer of a group sets its width. A precision without a kernel means float32.
    """

    def __init__(self, profile: JointProfile, levers: Collection[str] = EVERY_LEVER) -> None:
        self.profile, self._levers = profile, levers
        groups, layers = profile.groups, profile.layers
        names = [layer.name for layer in layers]
        self.owners = np.array([names.index(group.name) for group in groups], dtype=int)
        widths = np.array([(*group.widths, 0) for group in groups]).reshape(len(groups), REMOVED + 1)
        self.kept = widths / widths[:, :1]
        self._reads, self._writes = (
            np.array(
                [[getattr(layer, side).get(group.name, 0.0) for layer in layers] for group in groups]
            ).reshape(len(groups), len(layers))
            for side in ("reads", "writes")
        )
        self._is_ffn = np.isin(names, [group.name for group in groups if group.kind == "ffn"])
        self._fused_share = np.array([layer.inputs / layer.outputs for layer in layers])
        self.effective = self._effective_actions(None)

    def __len__(self) -> int:
        return len(self.profile.layers)

    @property
    def dense(self) -> Choices:
        """The dense model, but for a precision that is pinned."""
        return self.effective[:, 0].copy()

    @property
    def at_each_precision(self) -> Choices:
        """The unpruned model at each precision that has a kernel."""
        return np.unique(self.effective[:, : len(PRECISIONS)].T, axis=0)

    @property
    def positions(self) -> Floats:
        """For each group, its block's place from -0.5 to 0.5. A group outside the blocks has 0."""
        blocks = [group.block for group in self.profile.groups]
        last = max(filter(None, blocks), default=0)
        return np.array([0.0 if block is None or not last else block / last - 0.5 for block in blocks])

    def restricted(self, levers: Collection[str], pinned: Precision | None = None) -> "LayerActions":
        """A copy with only those of its levers, and every layer that can be at the `pinned` precision."""
        other = copy.copy(self)
        other._levers = [lever for lever in self._levers if lever in levers]
        other.effective = other._effective_actions(pinned if "bits" in self._levers else None)
        return other

    def legal(self, choices: Choices) -> Choices:
        return self.effective[np.arange(len(self)), choices]

    def options(self, layer: int) -> Choices:
        return np.unique(self.effective[layer])

    def neighbours(self, choices: Choices) -> Choices:
        """Every plan that differs from this one in one layer at most."""
        moves = [(layer, option) for layer in range(len(self)) for option in self.options(layer)]
        plans, (layers, options) = np.tile(choices, (len(moves), 1)), np.array(moves).T
        plans[np.arange(len(moves)), layers] = options
        return plans

    def levels(self, choices: Choices) -> Choices:
        """For each group, its place in `KEPT_SHARES`, or `REMOVED`."""
        return choices[..., self.owners] // len(PRECISIONS)

    def lacks_attention(self, choices: Choices) -> Masks:
        """Whether a transformer has lost the attention layer of every block."""
        groups = self.profile.groups
        is_attention = np.array([each.kind == "heads" for each in groups], dtype=bool)
        blocks = {each.block for each in groups} - {None}
        removed = (self.levels(choices)[..., is_attention] == REMOVED).sum(axis=-1)
        return np.asarray((removed == len(blocks)) & bool(blocks))

    def shapes(self, choices: Choices) -> Shapes:
        dropped = 1 - self.kept[np.arange(len(self.owners)), self.levels(choices)]
        inputs, outputs = (np.maximum(1 - dropped @ side, 0) for side in (self._reads, self._writes))
        # Without its GELU, an FFN is one square layer in its first layer's place.
        outputs = np.where(self._is_ffn & (outputs < 1e-9), inputs * self._fused_share, outputs)
        return Shapes(inputs, outputs, choices % len(PRECISIONS), (inputs > 1e-9) & (outputs > 1e-9))

    def plan(self, choices: Choices) -> Plan:
        levels = list(zip(self.profile.groups, self.levels(choices), strict=True))
        shapes = self.shapes(choices)
        removed = [(group.kind, group.block or 0) for group, level in levels if level == REMOVED]
        layers = zip(self.profile.layers, shapes.precisions, shapes.runs, strict=True)
        return replace(
            self.profile.setting,
            attention=tuple(block for kind, block in removed if kind == "heads"),
            gelu=tuple(block for kind, block in removed if kind == "ffn"),
            widths={group.name: group.widths[level] for group, level in levels if 0 < level < REMOVED},
            precisions={layer.name: PRECISIONS[precision] for layer, precision, runs in layers if runs},
            importance=self.profile.importance,
        )

    def choices(self, plan: Plan) -> Choices:
        """The plan's actions. A width that no action gives counts as the nearest one."""
        levels = np.zeros(len(self), dtype=int)
        for group, owner in zip(self.profile.groups, self.owners, strict=True):
            width = (plan.widths or {}).get(group.name, group.widths[0])
            nearest = np.abs(np.subtract(group.widths, width)).argmin()
            levels[owner] = REMOVED if group.is_removed_by(plan) else nearest
        precisions = [
            (plan.precisions or {}).get(
                layer.name, (not layer.is_convolution and plan.linear_precision) or "float32"
            )
            for layer in self.profile.layers
        ]
        return action(levels, np.array([PRECISIONS.index(each) for each in precisions]))

    def _effective_actions(self, pinned: Precision | None) -> Choices:
        levels = np.zeros((len(self), REMOVED + 1), dtype=int)
        for group, owner in zip(self.profile.groups, self.owners, strict=True):
            if "width" in self._levers:
                levels[owner] = [group.widths.index(width) for width in (*group.widths, group.widths[-1])]
            if "depth" in self._levers and group.block is not None:
                levels[owner, REMOVED] = REMOVED
        asked = [pinned or (each if "bits" in self._levers else "float32") for each in PRECISIONS]
        precisions = np.array(
            [
                [PRECISIONS.index(each) * (each in layer.errors) for each in asked]
                for layer in self.profile.layers
            ]
        )
        return action(levels[:, :, None], precisions[:, None]).reshape(len(self), ACTIONS)
