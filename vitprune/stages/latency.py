"""Timing on the user's deployment: the table of layer costs, and single plans."""

from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from vitprune.core.intervals import speedup_interval
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import LatencyTable
from vitprune.core.progress import Progress
from vitprune.core.result import Estimate
from vitprune.outputs.journal import Journal
from vitprune.predictor import probes
from vitprune.predictor.costs import dense_layers, plan_layers, stem_layer
from vitprune.runtimes.runners import Runner, bind, open_runner
from vitprune.runtimes.timing import Call, Repeats, steady_times, time_pair, time_side_by_side
from vitprune.stages.load import Workload

# Random plans check the table, and then join its fit: with settings, each cost rests on a single probe.
CHECK_PLANS, CHECK_PLANS_WITH_SETTINGS = 3, 10
TRIAL_SPELLS = 3
# A table's time for timing is for this many models, and grows with more.
MODELS_PER_SPELL = 10
# Each onnxruntime session holds its own weights, so only this much of them is open at a time.
OPEN_BYTES, LEAST_OPEN_MODELS = 3e9, 4
# Every figure is a ratio to the dense model's, so that is timed more often than the others.
DENSE_CALLS = 3


class Stopwatch:
    """Speed does not depend on the weights, so a plan can be timed before it is recovered."""

    def __init__(self, workload: Workload, seconds: float, progress: Progress, journal: Journal) -> None:
        self._workload, self._progress, self._journal = workload, progress, journal
        self._seconds = seconds
        self._plan_repeats = Repeats(seconds / 3, min_rounds=11, max_rounds=100)
        self._stand_ins = workload.surgeon.blank_stand_ins()
        self._speedups: dict[Plan, Estimate] = {}

    @cached_property
    def dense_call(self) -> Call:
        """For timing only: an export made now may precede the fitting of the head."""
        return self.open(self._workload.surgeon.dense)

    def bind(self, runner: Runner, image_size: int | None = None) -> Call:
        deployment, images = self._workload.deployment, self._workload.calibration.at(image_size)
        return bind(runner, images.batch(deployment.batch_size))

    def open(self, model: nn.Module, image_size: int | None = None) -> Call:
        input_size = self._workload.card.preprocessing.at(image_size).input_size
        return self.bind(open_runner(model, self._workload.deployment, input_size), image_size)

    def open_plan(self, plan: Plan) -> Call:
        return self.open(self._workload.surgeon.view(plan, self._stand_ins), plan.image_size)

    def speedup(self, plan: Plan) -> Estimate:
        if plan not in self._speedups:
            timing = self._journal.once(
                f"timing {plan}",
                lambda: {
                    "ratios": torch.tensor(
                        astuple(self.speedup_of(self.open_plan(plan)))[:3], dtype=torch.float64
                    )
                },
            )
            self._speedups[plan] = Estimate(*timing["ratios"].tolist())
        return self._speedups[plan]

    def speedup_of(self, call: Call) -> Estimate:
        return speedup_interval(*time_pair(self.dense_call, call, self._plan_repeats, TRIAL_SPELLS).T)

    def measure_table(self, with_settings: bool) -> LatencyTable:
        """`with_settings` adds the costs of token merging, and those of every layer on fewer tokens."""
        layout, rng = self._workload.layout, np.random.default_rng(0)
        sizes: list[int | None] = [None]
        count = CHECK_PLANS_WITH_SETTINGS if with_settings else CHECK_PLANS
        plans = list(dict.fromkeys([*probes.probe_plans(layout.depth), *probes.stage_probes(layout)]))
        checks = probes.random_plans(layout.depth, count, rng)
        if with_settings:
            sizes += probes.probed_sizes(layout)
            plans += probes.size_probes(layout)
        models = [dense_layers(layout), *([stem_layer(layout, Plan(image_size=size))] for size in sizes)]
        knots = [layer for layers in (*models, *map(partial(plan_layers, layout), plans)) for layer in layers]
        if with_settings:
            knots += probes.merge_knots(layout)
            plans += probes.merge_probes(layout)
            checks = [probes.with_random_setting(plan, layout, rng) for plan in checks]
        models += [plan_layers(layout, plan) for plan in plans + checks]

        family = self._workload.surgeon.family
        openers = [partial(self.open, family.stem(size), size) for size in sizes]
        times_ms = self.time_all([*openers, *(partial(self.open_plan, plan) for plan in plans + checks)])

        fitted = len(models) - len(checks)
        held_out = LatencyTable(probes.fit_costs(knots, models[:fitted], times_ms[:fitted].tolist()))
        errors = probes.errors_percent(layout, held_out, checks, times_ms[0] / times_ms[fitted:])
        return LatencyTable(probes.fit_costs(knots, models, times_ms.tolist()), float(np.median(errors)))

    def time_all(self, openers: Sequence[Callable[[], Call]], seconds: float | None = None) -> Floats:
        """The dense model's milliseconds, then each other's. Groups are scaled to agree on the dense one."""
        workload, at_once = self._workload, len(openers)
        if workload.deployment.runtime == "onnx":
            at_once = max(int(OPEN_BYTES / workload.layout.size_bytes), LEAST_OPEN_MODELS)
        dense_ms, shares = [], [1.0]
        for start in range(0, len(openers), at_once):
            times_ms = self._time_group(openers[start : start + at_once], seconds or self._seconds)
            dense_ms.append(times_ms[:DENSE_CALLS].mean())
            shares += list(times_ms[DENSE_CALLS:] / dense_ms[-1])
        return np.median(dense_ms) * np.array(shares)

    def _time_group(self, openers: Sequence[Callable[[], Call]], seconds: float) -> Floats:
        calls = [self.dense_call] * DENSE_CALLS
        calls += [each() for each in self._progress.track("Building models to time", openers)]
        repeats = Repeats(seconds * len(calls) / MODELS_PER_SPELL, max_rounds=60)
        return steady_times(time_side_by_side(calls, repeats, self._progress, "Timing layers"))
