"""Search here, deploy there: measuring a table on the target device, and using it on another machine."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from vitprune.core.config import Config
from vitprune.core.device_table import DeviceTable
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.profile import Deployment, LatencyTable, Profile
from vitprune.core.progress import Progress
from vitprune.core.result import Estimate, OnTarget, Result
from vitprune.core.storage import read_json
from vitprune.outputs.journal import Journal
from vitprune.predictor.costs import PlanCosts, plan_speedup
from vitprune.pruning.sizes import structure
from vitprune.runtimes.devices import machine_name
from vitprune.runtimes.runners import resolve_deployment, torch_threads
from vitprune.stages import effort
from vitprune.stages.latency import Stopwatch
from vitprune.stages.load import Objects, Workload, load

NOISE_IMAGES, NOISE_SIDE = 20, 64


def measure_device_table(config: Config, progress: Progress) -> DeviceTable:
    deployment = resolve_deployment(config.device, config.runtime, config.batch_size, config.num_threads)
    with torch_threads(deployment.threads):
        workload = _load_with_noise(config, deployment, progress)
        stopwatch = Stopwatch(workload, effort.MOST_TIMING_SECONDS, progress, Journal())
        latency = stopwatch.measure_table(config.varies_setting)
    return DeviceTable(
        workload.model_name,
        structure(workload.surgeon.dense),
        machine_name(deployment.device),
        deployment,
        workload.layout,
        latency,
    )


def _load_with_noise(config: Config, deployment: Deployment, progress: Progress) -> Workload:
    pixels = np.random.default_rng(0).integers(0, 256, (NOISE_IMAGES, NOISE_SIDE, NOISE_SIDE, 3), np.uint8)
    images = list(map(Image.fromarray, pixels))
    try:
        return load(config, deployment, progress, Objects(dataset=images))
    except InputError:
        # Without labels a model keeps its head; one that has none needs classes. Other faults recur.
        labelled = [(image, index % 2) for index, image in enumerate(images)]
        return load(config, deployment, progress, Objects(dataset=labelled))


class Elsewhere:
    """The table that a run was given."""

    def __init__(self, path: Path, with_settings: bool) -> None:
        self._path, self.table = path, read_json(path, DeviceTable)
        if with_settings and not self.table.latency.covers_settings:
            raise InputError(
                f"--latency-table {path} has no costs for tokens and resolution. "
                "Run vitprune latency with this run's --levers."
            )

    def check(self, workload: Workload) -> None:
        self.table.check_fits(self._path, workload.layout, structure(workload.surgeon.dense))

    def retimed(self, profile: Profile) -> Profile:
        self.table.check_fits(self._path, profile.layout)
        return self.table.put_into(profile)

    def forecast(self, plan: Plan) -> OnTarget:
        """Raises where the table lacks a cost of the plan."""
        if plan.setting != Plan() and not self.table.latency.covers_settings:
            raise InputError(
                f"--latency-table {self._path} has no costs for the plan's image size or merging. "
                "Run vitprune latency with --levers depth,tokens,resolution."
            )
        layout = self.table.layout
        costs = PlanCosts(layout, self.table.latency, plan.setting)
        return OnTarget(
            self.table.machine,
            self.table.deployment,
            predicted_speedup=float(costs.speedup(plan.mask(layout.depth))),
            predicted_latency_ms=float(costs.latency_ms(plan.mask(layout.depth))),
            table_error_percent=self.table.latency.check_error_percent,
        )

    def judged(self, result: Result) -> Result:
        """`result` with the forecast. Its verdict must not yet count any speed that was measured here."""
        if result.plan is None:
            return result
        on_target, wanted = self.forecast(result.plan), result.target.speedup
        return replace(
            result,
            on_target=on_target,
            target_met=result.target_met and (wanted is None or on_target.predicted_speedup >= wanted),
            speedup=result.speedup and replace(result.speedup, predicted=None),
            searchers=tuple(replace(each, measured_speedup=None) for each in result.searchers),
        )


class TableStopwatch(Stopwatch):
    """Answers the search from another device's table, so that no timing of this machine steers it."""

    def __init__(self, workload: Workload, seconds: float, progress: Progress, table: LatencyTable) -> None:
        super().__init__(workload, seconds, progress, Journal())
        self._table = table

    def speedup(self, plan: Plan) -> Estimate:
        predicted = plan_speedup(self._workload.layout, self._table, plan)
        return Estimate(predicted, predicted, predicted, predicted)

    def measure_table(self, with_settings: bool) -> LatencyTable:
        return self._table
