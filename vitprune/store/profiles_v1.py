"""The migration of profiles and latency tables from format version 1.

That version had a profile for each environment. JointCompress-v0's only needs its fields sorted anew.
ViTPrune-v0's had a cost for each operation at a few token counts, which were fitted to whole timed models.
Its sites become layers with those costs, and the models that it was fitted to become its timings.
"""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vitprune.core.config import DEPTH_ENV
from vitprune.core.errors import InputError
from vitprune.core.layout import REMOVED, GroupFacts, KernelCost, LayerFacts, Layout
from vitprune.core.limits import check_range
from vitprune.core.plan import Plan, Precision
from vitprune.core.profile import LatencyTable, Profile, TimedPlan
from vitprune.core.storage import as_fields, validated
from vitprune.predictor.probes import depth_probes, site_groups
from vitprune.predictor.units import EVERY_LEVER


@dataclass(frozen=True)
class Operation:
    """The key of a cost. The stem is all that lies outside the blocks."""

    operation: Literal["stem", "attention", "class_attention", "ffn", "linear", "tome", "gtp", "ward"]
    tokens: int
    widths: tuple[int, ...]
    precision: Precision = "float32"


@dataclass(frozen=True)
class Cost:
    layer: Operation
    latency_ms: float


@dataclass(frozen=True)
class Costs:
    """The `latency` of a profile of ViTPrune-v0."""

    costs: tuple[Cost, ...]
    check_error_percent: float | None = None

    def ms(self, operation: str, tokens: float, widths: tuple[int, ...], precision: str) -> float:
        """Returns an operation's time, on the straight line between the token counts that have a cost."""
        known = sorted(
            (each.layer.tokens, each.latency_ms)
            for each in self.costs
            if (each.layer.operation, each.layer.widths, each.layer.precision)
            == (operation, widths, precision)
        )
        if not known:
            raise InputError(f"The profile's latency table lacks the cost of {operation}. Make it again.")
        return max(float(np.interp(tokens, [count for count, _ in known], [ms for _, ms in known])), 1e-9)

    def model_ms(self, layout: Layout, plan: Plan) -> float:
        """Returns the time of a whole model."""
        ms, tokens = partial(self.ms, precision=plan.precision_of("")), layout.tokens_left(plan)
        last = max(set(range(layout.depth)) - set(plan.attention)) if layout.live_tokens else layout.depth
        total = ms("stem", tokens[0], (layout.blocks[0].width,))
        for index, block in enumerate(layout.blocks):
            entering, left, width = tokens[index], tokens[index + bool(plan.merge)], (block.width,)
            if index not in plan.attention:
                total += ms("attention" if index < last else "class_attention", entering, width)
            if index >= last:
                left = layout.live_tokens or left
            elif plan.merge_kind and left < entering:
                total += ms(plan.merge_kind, entering, width)
            total += (
                ms("linear", left, width) if index in plan.gelu else ms("ffn", left, (*width, block.hidden))
            )
        return total


def migrated_profile(path: Path, fields: dict[str, Any]) -> Profile:
    """Returns the profile that a file of version 1 holds."""
    try:
        return _joint_profile(path, fields) if "env" in fields else _site_profile(path, fields)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not a valid Profile: it lacks a field, or one is wrong ({error})."
        ) from None


def migrated_table(path: Path, fields: dict[str, Any]) -> LatencyTable:
    """Returns the latency table that a file of version 1 holds."""
    blank = {"fingerprint": "", "data": "", "metric": "", "samples": []}
    own = {name: each for name, each in fields.items() if name not in ("structure", "machine")}
    profile = migrated_profile(path, own["layers"] if isinstance(own.get("layers"), dict) else blank | own)
    if not profile.layout:
        # JointCompress-v0's tables had the times at one image size, whatever levers they named.
        profile = replace(profile, levers=tuple(each for each in profile.levers if each in EVERY_LEVER))
    return LatencyTable(str(fields.get("structure")), str(fields.get("machine")), profile)


def _joint_profile(path: Path, fields: dict[str, Any]) -> Profile:
    kept = {
        name: each for name, each in fields.items() if name not in ("trials", "fits_collapse", "fits_trend")
    }
    trials, setting = fields.get("trials", []), validated(path, Plan, fields.get("setting", {}))
    scores = [
        {name: each[name] for name in ("plan", "accuracy", "logit_error") if name in each} for each in trials
    ]
    kept["samples"] = [each | {"origin": "site"} for each in scores if "accuracy" in each]
    kept["timings"] = [
        {"plan": each["plan"], "speedup": each["speedup"]} for each in trials if "speedup" in each
    ]
    profile = validated(path, Profile, kept)
    sites = {
        each.name: 2 * each.block + (each.kind == "ffn") for each in profile.groups if each.block is not None
    }
    layers = (
        replace(each, site=next((sites[name] for name in (*each.reads, *each.writes) if name in sites), None))
        for each in profile.layers
    )
    # Its layers' times are those under its setting, and it has no layout that would give any other's.
    timings = tuple(each for each in profile.timings if each.plan.in_float.setting == setting)
    return replace(profile, layers=tuple(layers), timings=timings, image_size=setting.image_size)


def _site_profile(path: Path, fields: dict[str, Any]) -> Profile:
    blocks = [dict(each) for each in fields["layout"]["blocks"]]
    saved = [(each.pop("attention_bytes") // 4, each.pop("gelu_bytes") // 4) for each in blocks]
    layout = validated(path, Layout, fields["layout"] | {"blocks": blocks})
    table = validated(path, Costs, fields["latency"])
    check_range("latency", (each.latency_ms for each in table.costs), 0)
    dense_ms, plans = table.model_ms(replace(layout, live_tokens=None), Plan()), _timed_plans(table, layout)
    layers = [_layer(table, layout, "stem", None, 1, 1)]
    for index, (block, (attention, gelu)) in enumerate(zip(layout.blocks, saved, strict=True)):
        layers.append(_layer(table, layout, "attention", 2 * index, attention, block.width))
        layers.append(_layer(table, layout, "ffn", 2 * index + 1, gelu + block.width**2, block.hidden))
    groups = [
        GroupFacts(
            each.name,
            "ffn" if site % 2 else "heads",
            (each.outputs,) * REMOVED,
            (0,) * (REMOVED + 1),
            site // 2,
        )
        for site, each in enumerate(layers[1:])
    ]
    levers = ["depth", *["bits"] * any(each.is_quantized for each in plans)]
    levers += ["tokens", "resolution"] * any(each.merge for each in plans)
    dense = (each["accuracy"] for each in fields["samples"] if validated(path, Plan, each["plan"]) == Plan())
    added = {
        "env": DEPTH_ENV,
        "accuracy": next(dense, 0.0),
        "latency_ms": dense_ms,
        "between_ms": 0.0,
        "params": layout.size_bytes // 4 + 1,
        "size_bytes": layout.size_bytes,
        "groups": list(map(as_fields, groups)),
        "layers": list(map(as_fields, layers)),
        "levers": levers,
        "input_shape": [3, layout.image_size, layout.image_size] if layout.image_size else [],
        "layout": as_fields(layout),
        "timings": [as_fields(TimedPlan(each, dense_ms / table.model_ms(layout, each))) for each in plans],
        "check_error_percent": table.check_error_percent,
    }
    profile = validated(
        path, Profile, {name: each for name, each in fields.items() if name != "latency"} | added
    )
    return replace(profile, groups=site_groups(profile))


def _timed_plans(table: Costs, layout: Layout) -> list[Plan]:
    """Returns models like those that the costs were fitted to. Merges and smaller images came together."""
    half = layout.image_size and max(layout.image_size // layout.patch_size // 2, 1) * layout.patch_size
    merging = Plan(merge=(1,) * min(layout.depth - 1, layout.patches() - 1), merge_kind="ward")
    plans = []
    for precision in dict.fromkeys(each.layer.precision for each in table.costs):
        has_settings = any(
            (each.layer.operation, each.layer.precision) == ("ward", precision) for each in table.costs
        )
        for setting in (Plan(), merging, Plan(image_size=half)) if has_settings else [Plan()]:
            own = replace(setting, linear_precision=None if precision == "float32" else precision)
            plans += [own.with_sites(each.mask(layout.depth)) for each in depth_probes(layout.depth)]
    return list(dict.fromkeys(plans))


def _layer(
    table: Costs, layout: Layout, operation: str, site: int | None, weights: int, outputs: int
) -> LayerFacts:
    """Returns one layer that stands for the stem or for a whole site."""
    block, name = layout.blocks[(site or 0) // 2], operation if site is None else f"{operation} {site // 2}"
    widths, costs = (block.width, block.hidden)[: 1 + (operation == "ffn")], []
    # A fused FFN keeps the share of its outputs that leaves it a square matrix.
    fused_share = min(block.width**2 / weights, 1)
    outputs = max(round(block.width / fused_share), 1) if operation == "ffn" else outputs
    for each in (
        each for each in table.costs if (each.layer.operation, each.layer.widths) == (operation, widths)
    ):
        precision, share = each.layer.precision, each.layer.tokens / block.tokens
        costs.append(KernelCost(precision, 1, 1, max(each.latency_ms, 1e-9), share))
        if operation == "ffn" and share == 1:
            fused_ms = table.ms("linear", block.tokens, widths[:1], precision)
            costs.append(KernelCost(precision, 1, block.width / outputs, fused_ms))
    errors: dict[Precision, float] = {each.precision: 1e-4 for each in costs if each.precision != "float32"}
    writes = {} if site is None else {name: 1.0}
    return LayerFacts(
        name,
        False,
        block.width,
        outputs,
        block.tokens,
        max(weights, 1),
        {},
        writes,
        errors,
        tuple(costs),
        site,
    )
