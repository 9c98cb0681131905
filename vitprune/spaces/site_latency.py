"""The measurement of ViTPrune-v0's latency table: whole models are timed, and layer costs fitted to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Literal, NamedTuple

import numpy as np

from vitprune.core.plan import Floats, Plan, Precision
from vitprune.core.profile import LatencyTable, Layer, Layout
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.sites import probes
from vitprune.predictor.sites.costs import dense_layers, plan_layers, stem_layer
from vitprune.pruning.pruner import Pruner
from vitprune.runtimes.base import Engine
from vitprune.runtimes.timing import Repeats, Timer, time_side_by_side

# Random plans check the table, and then join its fit: with settings, each cost rests on a single probe.
CHECK_PLANS, CHECK_PLANS_WITH_SETTINGS = 3, 10
# Where every model must be exported, so many blocks stand for all in the probes of settings.
SHALLOW_DEPTH = 4
# A timing window is for this many models, and grows with more.
MODELS_PER_WINDOW = 10
# An exported engine holds its own weights, so only this much of them is open at a time.
OPEN_BYTES, MIN_OPEN_MODELS = 3e9, 4
# Every figure is a ratio to the dense model's, so that is timed more often than the others.
DENSE_TIMERS = 3


class Probe(NamedTuple):
    """A model to time: a plan on the first `depth` blocks. A `check` is first held out of the fit."""

    plan: Plan
    depth: int
    role: Literal["knot", "merge", "check"] = "knot"

    def layers(self, layout: Layout) -> list[Layer]:
        return (
            plan_layers(_first_blocks(layout, self.depth), self.plan)
            if self.depth
            else [stem_layer(layout, self.plan)]
        )


def measure_table(evaluator: Evaluator, precisions: Mapping[Precision | None, bool]) -> LatencyTable:
    """The costs at each precision; where it maps to True, with those of merging and of fewer tokens."""
    workload, layout = evaluator.workload, evaluator.workload.layout
    assert layout
    shallow = min(SHALLOW_DEPTH, layout.depth) if workload.runtime.exports else layout.depth
    chosen = [
        each._replace(plan=replace(each.plan, linear_precision=precision))
        for precision, with_settings in precisions.items()
        for each in _probes(layout, shallow, with_settings)
    ]
    # Probes that share an export are then neighbours.
    chosen = sorted(
        dict.fromkeys(chosen), key=lambda each: (each.role == "check", each.depth, str(each.plan.in_float))
    )
    knots = [layer for each in chosen if each.role == "knot" for layer in each.layers(layout)]
    for precision, with_settings in precisions.items():
        knots += dense_layers(layout, precision)
        knots += probes.merge_knots(layout, precision or "float32") if with_settings else []

    @lru_cache(1)
    def export(plan: Plan, depth: int) -> Engine:
        pruner, family = workload.pruner, workload.pruner.family
        if 0 < depth < layout.depth:
            pruner = Pruner(family.with_blocks(family.blocks[:depth]), bool(pruner.live_tokens))
        return workload.float_engine(pruner.view(plan) if depth else family.stem(plan.image_size), plan)

    def timer(probe: Probe) -> Timer:
        engine = evaluator.quantize(export(probe.plan.in_float, probe.depth), probe.plan, 1)
        return evaluator.timer(engine, probe.plan.image_size)

    timers = [partial(timer, each) for each in chosen]
    times_ms = np.array(evaluator.timed(f"layers {dict(precisions)}", partial(time_all, evaluator, timers)))
    models = [dense_layers(layout), *(each.layers(layout) for each in chosen)]
    checks = [each.plan for each in chosen if each.role == "check"]
    fitted = len(models) - len(checks)
    held_out = LatencyTable(probes.fit_costs(knots, models[:fitted], times_ms[:fitted].tolist()))
    errors = probes.errors_percent(layout, held_out, checks, times_ms[0] / times_ms[fitted:])
    return LatencyTable(probes.fit_costs(knots, models, times_ms.tolist()), float(np.median(errors)))


def time_all(
    evaluator: Evaluator, builders: Sequence[Callable[[], Timer]], seconds: float | None = None
) -> Floats:
    """The dense model's milliseconds, then each other's. Groups are scaled to agree on the dense one."""
    workload, progress, at_once = evaluator.workload, evaluator.progress, len(builders)
    if workload.runtime.exports and workload.layout:
        at_once = max(int(OPEN_BYTES / workload.layout.size_bytes), MIN_OPEN_MODELS)
    dense_ms, shares = [], [1.0]
    for start in range(0, len(builders), at_once):
        timers = [evaluator.timer(evaluator.dense_engine)] * DENSE_TIMERS
        timers += [
            each() for each in progress.track("Building models to time", builders[start : start + at_once])
        ]
        repeats = Repeats(
            (seconds or evaluator.budget.timing_seconds) * len(timers) / MODELS_PER_WINDOW, max_rounds=60
        )
        times_ms = time_side_by_side(timers, repeats, progress, "Timing layers").steady_ms()
        dense_ms.append(times_ms[:DENSE_TIMERS].mean())
        shares += list(times_ms[DENSE_TIMERS:] / dense_ms[-1])
    return np.median(dense_ms) * np.array(shares)


def _probes(layout: Layout, shallow: int, with_settings: bool) -> Iterator[Probe]:
    rng = np.random.default_rng(0)
    checks = probes.random_plans(
        layout.depth, CHECK_PLANS_WITH_SETTINGS if with_settings else CHECK_PLANS, rng
    )
    yield Probe(Plan(), 0)
    yield from (
        Probe(plan, layout.depth)
        for plan in (*probes.probe_plans(layout.depth), *probes.stage_probes(layout))
    )
    if with_settings:
        yield from (Probe(Plan(image_size=size), 0) for size in probes.probed_sizes(layout))
        yield from (Probe(plan, shallow) for plan in probes.size_probes(_first_blocks(layout, shallow)))
        yield from (
            Probe(plan, shallow, "merge") for plan in probes.merge_probes(_first_blocks(layout, shallow))
        )
        checks = [probes.with_random_setting(plan, layout, rng) for plan in checks]
    yield from (Probe(plan, layout.depth, "check") for plan in checks)


def _first_blocks(layout: Layout, depth: int) -> Layout:
    return replace(layout, blocks=layout.blocks[:depth])
