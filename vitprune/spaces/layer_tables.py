"""The tables of a joint profile: each group's widths and each layer's kernels, with estimated errors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from vitprune.core.digest import digest
from vitprune.core.joint import GroupFacts, JointProfile, KernelCost, LayerFacts
from vitprune.core.plan import Importance, Plan, Precision
from vitprune.evaluator.evaluator import Evaluator
from vitprune.pruning.layers import Call, marked, trace_calls
from vitprune.pruning.sizes import count_parameters
from vitprune.pruning.width.channels import Side
from vitprune.pruning.width.groups import Group
from vitprune.runtimes.base import Kernel
from vitprune.runtimes.timing import Repeats, time_side_by_side
from vitprune.workload import Workload

# Of `KEPT_SHARES`: all, half and an eighth.
TIMED_LEVELS = (0, 4, 7)
MIN_SHARE_BETWEEN_KERNELS = 0.05


def measure_tables(evaluator: Evaluator, importance: Importance, levers: tuple[str, ...]) -> JointProfile:
    """A profile without trials. A run that only quantizes needs no groups, and so no dependency graph."""
    workload, base = evaluator.workload, Plan(image_size=evaluator.base_size)
    calls = _calls(workload, base)
    groups = list(evaluator.channels.groups.values()) if {"width", "depth"} & set(levers) else []
    offered = evaluator.dense_engine.precisions()

    def time_kernels(kernels: tuple[Kernel, ...]) -> list[float]:
        # Many layers have the same shapes, and so the same key.
        key = f"kernels {digest(repr(kernels).encode())}"
        return evaluator.timed(key, partial(workload.runtime.time_kernels, kernels))

    layers = [
        _layer(evaluator, name, calls[name], groups, offered.get(name, ()), time_kernels)
        for name in evaluator.progress.track("Timing kernels", list(calls))
    ]
    repeats = Repeats(0.2 * evaluator.budget.timing_seconds)
    timers = [evaluator.timer(evaluator.dense_engine)]
    (latency_ms,) = evaluator.timed(
        "profiled latency", lambda: [time_side_by_side(timers, repeats).latency_ms()]
    )
    base_ms = latency_ms / evaluator.speedup(base, 1).measured if base.image_size else latency_ms
    between_ms = base_ms - sum(layer.costs[0].latency_ms for layer in layers)
    return JointProfile(
        model=workload.model_name,
        fingerprint=workload.fingerprint,
        data=workload.splits.name,
        metric=workload.metric_name,
        deployment=workload.deployment,
        importance=importance,
        accuracy=evaluator.teacher.dense_score.accuracy,
        latency_ms=latency_ms,
        between_ms=max(between_ms, MIN_SHARE_BETWEEN_KERNELS * base_ms),
        params=count_parameters(workload.dense),
        size_bytes=evaluator.dense_engine.size_bytes,
        groups=tuple(_group(each, evaluator.channels.unit_errors(importance, each)) for each in groups),
        layers=tuple(layers),
        input_shape=workload.card.input_shape,
        levers=levers,
        fits_collapse=True,
        fits_trend=True,
        setting=base,
        base=base,
    )


def under_setting(profile: JointProfile, setting: Plan, workload: Workload) -> JointProfile:
    """The profile under another setting. A layer's time is taken to follow its tokens."""
    calls, layers = _calls(workload, setting), []
    for layer in profile.layers:
        rows = math.prod(calls[layer.name].outputs) // layer.outputs
        costs = (replace(cost, latency_ms=cost.latency_ms * rows / layer.rows) for cost in layer.costs)
        layers.append(replace(layer, rows=rows, costs=tuple(costs)))
    share = sum(layer.rows for layer in layers) / sum(layer.rows for layer in profile.layers)
    return replace(profile, layers=tuple(layers), setting=setting, between_ms=share * profile.between_ms)


def without_slow_int4(profile: JointProfile) -> JointProfile:
    """The profile without 4 bits, if the whole model was timed in them and was no faster than in int8."""
    speedups = {
        next(iter(kinds)): trial.speedup
        for trial in profile.trials
        if trial.speedup and trial.plan.in_float == profile.base
        if len(kinds := set((trial.plan.precisions or {}).values())) == 1
    }
    if speedups.get("int4", math.inf) > speedups.get("int8", 0):
        return profile
    layers = (
        replace(layer, errors={key: each for key, each in layer.errors.items() if key != "int4"})
        for layer in profile.layers
    )
    return replace(profile, layers=tuple(layers))


def _calls(workload: Workload, setting: Plan) -> dict[str, Call]:
    return trace_calls(workload.pruner.view(setting), workload.batch(1, setting.image_size))


def _group(group: Group, unit_errors: torch.Tensor) -> GroupFacts:
    errors = tuple(float(unit_errors[kept:].sum()) for kept in (*group.unit_counts, 0))
    return GroupFacts(group.name, group.kind, tuple(map(group.width, group.unit_counts)), errors, group.block)


def _layer(
    evaluator: Evaluator,
    name: str,
    call: Call,
    groups: list[Group],
    precisions: Sequence[Precision],
    time_kernels: Callable[[tuple[Kernel, ...]], list[float]],
) -> LayerFacts:
    layer, deployment = marked(evaluator.workload.dense)[name], evaluator.workload.deployment
    reads, writes = (_shares(groups, name, side) for side in ("in", "out"))
    read_shares, written_shares = (_timed_shares(groups, each) for each in (reads, writes))
    points = list(product(("float32", *precisions), read_shares, written_shares))
    kernels = tuple(_kernel(layer, call, deployment.batch_size, *point) for point in points)
    is_convolution = not isinstance(layer, nn.Linear)
    return LayerFacts(
        name,
        is_convolution,
        inputs=call.inputs[1 if is_convolution else -1],
        outputs=len(layer.weight),
        rows=math.prod(call.outputs) // len(layer.weight),
        weights=layer.weight.numel(),
        reads=reads,
        writes=writes,
        errors={each: evaluator.channels.sensitivity.precisions[name, each] for each in precisions},
        costs=tuple(KernelCost(*point, ms) for point, ms in zip(points, time_kernels(kernels), strict=True)),
    )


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


def _kernel(layer: Any, call: Call, batch: int, precision: Any, read: float, written: float) -> Kernel:
    outputs, inputs = (
        max(round(share * size), 1) for share, size in zip((written, read), layer.weight.shape, strict=False)
    )
    images = batch * call.inputs[0]
    if isinstance(layer, nn.Linear):
        return Kernel((images, *call.inputs[1:-1], inputs), (outputs, inputs), precision)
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
