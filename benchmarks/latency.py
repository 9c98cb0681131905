"""The latency table's error on random plans, and a plan's speed-up with and without `torch.compile`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import workloads
from vitprune.compression.model_timing import time_plans
from vitprune.compression.profiling import timed_sites
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.storage import read_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.probes import random_site_plans
from vitprune.predictor.validation import latency_errors_percent
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.timing import Repeats, time_side_by_side

PLANS = 20
# The table draws its own checks from seed 0.
SEED = 1
# Twice what the table gets, so that the error is mostly the table's.
TRUTH_SECONDS = 24


def table_errors(evaluator: Evaluator) -> None:
    profile = timed_sites(evaluator, Config(), ("depth",))
    plans = random_site_plans(profile.depth, PLANS, np.random.default_rng(SEED))
    errors = latency_errors_percent(profile, time_plans(evaluator, plans, TRUTH_SECONDS))
    print(f"Median error {np.median(errors):.1f}%, worst {max(errors):.1f}% of the measured time")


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
    parser.add_argument("--compile", type=Path, metavar="PLAN.json", help="time this plan instead")
    flags = parser.parse_args()
    plan = read_json(flags.compile, Plan) if flags.compile else None
    config = replace(workloads.configure(flags), runtime=flags.runtime)
    evaluator = workloads.open_evaluator(flags.workload, config)
    if plan is None:
        table_errors(evaluator)
    else:
        compiled_speedup(evaluator, plan)


if __name__ == "__main__":
    workloads.run(main)
