"""The latency table's error on random plans, and a plan's speed-up with and without `torch.compile`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from vitprune.core.plan import Plan
from vitprune.core.storage import read_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.sites.probes import errors_percent, random_plans, with_random_setting
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.timing import Repeats, Timer, time_side_by_side
from vitprune.spaces.site_latency import measure_table, time_all

PLANS = 20
# The table draws its own checks from seed 0.
SEED = 1
# Twice what the table gets, so that the error is mostly the table's.
TRUTH_SECONDS = 24


def table_errors(evaluator: Evaluator, with_settings: bool) -> None:
    def timer(plan: Plan) -> Timer:
        return evaluator.timer(evaluator.engine(evaluator.build(plan, None), plan), plan.image_size)

    layout, rng = evaluator.workload.layout, np.random.default_rng(SEED)
    assert layout
    table, plans = measure_table(evaluator, {None: with_settings}), random_plans(layout.depth, PLANS, rng)
    groups = {"Depth alone": plans}
    if with_settings:
        groups["With settings"] = [with_random_setting(plan, layout, rng) for plan in plans]
    for name, group in groups.items():
        times_ms = time_all(evaluator, [partial(timer, plan) for plan in group], TRUTH_SECONDS)
        errors = errors_percent(layout, table, group, times_ms[0] / times_ms[1:])
        print(
            f"{name}: median error {np.median(errors):.1f}%, worst {errors.max():.1f}% of the measured time"
        )


def compiled_speedup(evaluator: Evaluator, plan: Plan) -> None:
    pruner = evaluator.workload.pruner
    models: list[Any] = [(pruner.dense, None), (pruner.prune(plan), plan.image_size)]
    models += [(torch.compile(model, dynamic=False), size) for model, size in models]
    calls = [evaluator.timer(TorchEngine(model), size) for model, size in models]
    timing = time_side_by_side(calls, Repeats(seconds=20, min_rounds=25))
    for mode, dense in (("eager", 0), ("torch.compile", 2)):
        print(f"Measured, both under {mode}: {workloads.speedup_text(timing.speedup(dense + 1, over=dense))}")


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--runtime", choices=("torch", "onnx"), default="torch")
    parser.add_argument(
        "--settings", action="store_true", help="try the plans with a drawn size and merging too"
    )
    parser.add_argument("--compile", type=Path, metavar="PLAN.json", help="time this plan instead")
    flags = parser.parse_args()
    plan = read_json(flags.compile, Plan) if flags.compile else None
    config = replace(workloads.configure(flags), runtime=flags.runtime)
    evaluator = workloads.open_evaluator(flags.workload, config)
    if plan is None:
        table_errors(evaluator, flags.settings)
    else:
        compiled_speedup(evaluator, plan)


if __name__ == "__main__":
    workloads.run(main)
