"""Timing on the user's deployment: the table of layer costs, and single plans."""

import numpy as np
from torch import nn

from vitprune.core.intervals import speedup_interval
from vitprune.core.plan import Plan
from vitprune.core.profile import LatencyTable
from vitprune.core.progress import Progress
from vitprune.core.result import Estimate
from vitprune.predictor.costs import (
    PlanCosts,
    dense_layers,
    fit_costs,
    plan_layers,
    probe_plans,
    random_plans,
    stem_layer,
)
from vitprune.pruning.families import vit
from vitprune.runtimes.runners import Runner, open_runner
from vitprune.runtimes.timing import Repeats, steady_medians, time_side_by_side
from vitprune.stages.load import Workload

CHECK_PLANS = 3


class Stopwatch:
    """Speed does not depend on the weights, so a plan can be timed before it is recovered."""

    def __init__(self, workload: Workload, seconds: float, progress: Progress) -> None:
        self._workload, self._progress = workload, progress
        self._table_repeats = Repeats(seconds, max_rounds=60)
        self._plan_repeats = Repeats(seconds / 3, min_rounds=11, max_rounds=100)
        self._stand_ins = workload.surgeon.blank_stand_ins()
        self.dense = self.open(workload.surgeon.dense)
        self.images = workload.calibration.batch(workload.deployment.batch_size).to(
            workload.deployment.device
        )
        self._speedups: dict[Plan, Estimate] = {}

    def open(self, model: nn.Module) -> Runner:
        return open_runner(model, self._workload.deployment, self._workload.input_size)

    def open_plan(self, plan: Plan) -> Runner:
        return self.open(self._workload.surgeon.view(plan, self._stand_ins))

    def speedup(self, plan: Plan) -> Estimate:
        if plan not in self._speedups:
            times_ms = time_side_by_side([self.dense, self.open_plan(plan)], self.images, self._plan_repeats)
            self._speedups[plan] = speedup_interval(*times_ms.T)
        return self._speedups[plan]

    def measure_table(self) -> LatencyTable:
        layout = self._workload.layout
        probes = probe_plans(layout.depth)
        checks = random_plans(layout.depth, CHECK_PLANS, np.random.default_rng(0))
        runners = [self.dense, self.open(vit.with_blocks(self._workload.surgeon.dense, []))]
        runners += map(self.open_plan, self._progress.track("Building models to time", probes + checks))
        times_ms = steady_medians(
            time_side_by_side(runners, self.images, self._table_repeats, self._progress, "Timing layers")
        )

        models = [
            dense_layers(layout),
            [stem_layer(layout)],
            *(plan_layers(layout, plan) for plan in probes + checks),
        ]
        fitted = len(models) - len(checks)
        held_out = PlanCosts(layout, LatencyTable(fit_costs(models[:fitted], times_ms[:fitted].tolist())))
        predicted_ms = held_out.latency_ms(np.array([plan.mask(layout.depth) for plan in checks]))
        error_percent = 100 * float(np.median(np.abs(predicted_ms / times_ms[fitted:] - 1)))
        return LatencyTable(fit_costs(models, times_ms.tolist()), error_percent)
