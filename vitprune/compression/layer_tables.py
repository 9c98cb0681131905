"""The tables of a profile: each group's widths and each layer's kernels, with estimated errors."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from vitprune.core.config import DEPTH_ENV, Config
from vitprune.core.digest import digest
from vitprune.core.layout import GroupFacts, KernelCost, LayerFacts
from vitprune.core.plan import Plan, Precision
from vitprune.core.profile import Profile
from vitprune.evaluator.evaluator import Evaluator
from vitprune.pruning.blocks import PrunedBlock
from vitprune.pruning.families.widths import find_sites
from vitprune.pruning.layers import Call, marked, trace_calls
from vitprune.pruning.sizes import count_parameters
from vitprune.pruning.width.channels import Side
from vitprune.pruning.width.groups import Group, whole_site
from vitprune.runtimes.base import Kernel
from vitprune.runtimes.timing import Repeats, time_side_by_side

# Of `KEPT_SHARES`: all, half and an eighth.
TIMED_LEVELS = (0, 4, 7)
MIN_SHARE_BETWEEN_KERNELS = 0.05
# Where tokens can be merged, a block's layers are also timed on these shares of them.
TIMED_ROW_SHARES = (0.25, 0.5)
# A site's or a layer's first estimate in ViTPrune-v0, which its own samples then replace.
UNKNOWN_ERROR = 1e-4


def measure_tables(evaluator: Evaluator, config: Config, levers: tuple[str, ...]) -> Profile:
    """Returns a profile of the model that cuts are made from, with no samples and no whole timed models."""
    workload, base, has_sites = evaluator.workload, evaluator.teacher.worker.base, config.env == DEPTH_ENV
    setting = Plan(image_size=evaluator.base_size)
    # Any attention layer can become the last in ViTPrune-v0, so each is timed with all its tokens.
    model = base.dense if has_sites else workload.pruner.view(setting)
    calls = trace_calls(model, workload.batch(1, setting.image_size))
    sites = find_sites(base.pruner.blocks, calls, has_dead_tokens=False)
    if has_sites:
        groups = [whole_site(base.dense, site) for site in sites]
        errors = [torch.full((1,), UNKNOWN_ERROR)] * len(groups)
    else:
        # A run that only quantizes needs no groups, and so no dependency graph.
        groups = list(evaluator.channels.groups.values()) if {"width", "depth"} & set(levers) else []
        errors = [evaluator.channels.unit_errors(config.importance, each) for each in groups]
    offered, live_tokens = evaluator.uncut_engine.precisions(), has_sites and base.pruner.live_tokens
    site_of = {name: place for place, site in enumerate(sites) for name in site.layers}

    def layer(name: str) -> LayerFacts:
        if has_sites:
            in_int8 = (
                "bits" in levers
                and "int8" in offered.get(name, ())
                and isinstance(marked(model)[name], nn.Linear)
            )
            estimates: dict[Precision, float] = {"int8": UNKNOWN_ERROR} if in_int8 else {}
        else:
            estimates = {
                each: evaluator.channels.sensitivity.precisions[name, each] for each in offered.get(name, ())
            }
        facts = _layer(marked(workload.dense)[name], name, calls[name], groups, estimates, site_of.get(name))
        shares = ([live_tokens / facts.rows] if live_tokens else []) + [*TIMED_ROW_SHARES] * (
            "tokens" in levers or "resolution" in levers
        )
        is_timed = facts.site is not None and facts.rows * TIMED_ROW_SHARES[0] > 1
        return _timed(evaluator, facts, calls[name], groups, shares if is_timed else [])

    layers = list(map(layer, evaluator.progress.track("Timing kernels", list(calls))))
    timers = [evaluator.timer(evaluator.dense_engine)]
    repeats = Repeats(0.2 * evaluator.budget.timing_seconds)
    (latency_ms,) = evaluator.timed(
        "profiled latency", lambda: [time_side_by_side(timers, repeats).latency_ms()]
    )
    base_ms = latency_ms / evaluator.speedup(setting, 1).measured if setting.image_size else latency_ms
    between_ms = base_ms - sum(each.costs[0].latency_ms for each in layers)
    return Profile(
        env=config.env,
        model=workload.model_name,
        fingerprint=workload.fingerprint,
        data=workload.splits.name,
        metric=workload.metric_name,
        deployment=workload.deployment,
        accuracy=max(evaluator.teacher.dense_score.accuracy, -100),
        latency_ms=latency_ms,
        between_ms=max(between_ms, MIN_SHARE_BETWEEN_KERNELS * base_ms),
        params=count_parameters(workload.dense),
        size_bytes=evaluator.uncut_engine.size_bytes,
        groups=tuple(map(_group, groups, errors)),
        layers=tuple(_with_all_weights(layers, base.pruner.blocks) if has_sites else layers),
        levers=levers,
        importance=config.importance,
        input_shape=workload.card.input_shape,
        layout=base.layout,
        image_size=setting.image_size,
        base=setting,
        setting=setting,
        images=evaluator.images_digest if has_sites else None,
    )


def _group(group: Group, unit_errors: torch.Tensor) -> GroupFacts:
    errors = tuple(float(unit_errors[kept:].sum()) for kept in (*group.unit_counts, 0))
    return GroupFacts(group.name, group.kind, tuple(map(group.width, group.unit_counts)), errors, group.block)


def _layer(
    layer: Any, name: str, call: Call, groups: list[Group], errors: dict[Precision, float], site: int | None
) -> LayerFacts:
    is_convolution = not isinstance(layer, nn.Linear)
    return LayerFacts(
        name,
        is_convolution,
        inputs=call.inputs[1 if is_convolution else -1],
        outputs=len(layer.weight),
        rows=math.prod(call.outputs) // len(layer.weight),
        weights=layer.weight.numel(),
        reads=_shares(groups, name, "in"),
        writes=_shares(groups, name, "out"),
        errors=errors,
        costs=(),
        site=None if is_convolution else site,
    )


def _timed(
    evaluator: Evaluator, facts: LayerFacts, call: Call, groups: list[Group], row_shares: Sequence[float]
) -> LayerFacts:
    """Returns a layer with its kernel's time at each precision: at a few widths, and at `row_shares`."""
    workload, precisions = evaluator.workload, ("float32", *facts.errors)
    read, written = (_timed_shares(groups, each) for each in (facts.reads, facts.writes))
    if len(written) == 1 and any(each.name == facts.name and each.kind == "ffn" for each in groups):
        # Without its GELU, an FFN is one square layer.
        written.append(facts.inputs / facts.outputs)
    points = [KernelCost(*point, 0) for point in product(precisions, read, written)]
    points += [KernelCost(each, 1, 1, 0, share) for each in precisions for share in dict.fromkeys(row_shares)]
    layer, batch = marked(workload.dense)[facts.name], workload.deployment.batch_size
    kernels = tuple(_kernel(layer, call, batch, each) for each in points)
    # Many layers have the same shapes, and so the same key.
    times_ms = evaluator.timed(
        f"kernels {digest(repr(kernels).encode())}", partial(workload.runtime.time_kernels, kernels)
    )
    return replace(
        facts, costs=tuple(replace(each, latency_ms=ms) for each, ms in zip(points, times_ms, strict=True))
    )


def _with_all_weights(layers: list[LayerFacts], blocks: Sequence[PrunedBlock]) -> list[LayerFacts]:
    """Gives each site's last layer the weights that go with the site, but lie in no traced layer."""
    layers, last = (
        list(layers),
        {each.site: place for place, each in enumerate(layers) if each.site is not None},
    )
    for site, place in last.items():
        block = blocks[site // 2]
        # One vector stays in a site's place: attention's mean output, or the fused layer's bias.
        whole = (
            count_parameters(*((block.mlp,) if site % 2 else (block.norm1, block.attn)))
            - layers[place].outputs
        )
        others = sum(each.weights for each in layers[:place] if each.site == site)
        layers[place] = replace(layers[place], weights=whole - others)
    return layers


def _shares(groups: list[Group], name: str, side: Side) -> dict[str, float]:
    return {
        group.name: float((member.unit_of >= 0).double().mean())
        for group in groups
        for member in group.members
        if (member.name, member.side) == (name, side)
    }


def _timed_shares(groups: list[Group], held: dict[str, float]) -> list[float]:
    """The shares of a layer's channels that are left with all its groups at each of the timed levels."""
    own = [(held[group.name], group.unit_counts) for group in groups if group.name in held]
    left = (
        1 - sum(share * (1 - counts[level] / counts[0]) for share, counts in own) for level in TIMED_LEVELS
    )
    return list(dict.fromkeys(map(float, left)))


def _kernel(layer: Any, call: Call, batch: int, point: KernelCost) -> Kernel:
    precision, read, written = point.precision, point.input_share, point.output_share
    outputs, inputs = (
        max(round(share * size), 1) for share, size in zip((written, read), layer.weight.shape, strict=False)
    )
    images = batch * call.inputs[0]
    if isinstance(layer, nn.Linear):
        rows = (
            call.inputs[1:-1]
            if point.row_share == 1
            else [max(round(point.row_share * math.prod(call.inputs[1:-1])), 1)]
        )
        return Kernel((images, *rows, inputs), (outputs, inputs), precision)
    channels = outputs if written < 1 < layer.groups else inputs * layer.groups
    # A layer may pad by name or in its own `forward`, so the least padding that gives its output is taken.
    axes = zip(
        call.inputs[2:], call.outputs[2:], layer.kernel_size, layer.stride, layer.dilation, strict=True
    )
    pads = tuple(
        max(math.ceil(((after - 1) * stride + dilation * (size - 1) + 1 - before) / 2), 0)
        for before, after, size, stride, dilation in axes
    )
    return Kernel(
        (images, channels, *call.inputs[2:]),
        (outputs, inputs, *layer.kernel_size),
        precision,
        layer.stride,
        pads,
        layer.dilation,
    )
