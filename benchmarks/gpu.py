"""The GPU path in 8 minutes, with no download: its tests, a whole small run, and DeiT-B's published plan."""

import argparse
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import timm
import torch

import vitprune
from benchmarks import workloads
from vitprune.core.config import Config
from vitprune.core.errors import VitpruneError
from vitprune.data.datasets import read_digits
from vitprune.models.architecture import input_size
from vitprune.models.demo import train_small_vit
from vitprune.pacer import Pacer
from vitprune.pruning.pruner import Pruner
from vitprune.report.summary import print_result
from vitprune.runtimes.base import open_runtime, runtime_for
from vitprune.runtimes.devices import half_precision, machine_name
from vitprune.runtimes.timing import Repeats, time_side_by_side

TOTAL_SECONDS, TESTS_SECONDS, RUN_MINUTES = 480, 120, 1.5
# No pair is begun with less time left than two compilations take.
PAIR_SECONDS = 70
MODEL, BATCH_SIZES, REPEATS = "deit_base_patch16_224", (1, 256), Repeats(3, min_rounds=25)
# BoundaryDPT reports 1.58x for it.
PUBLISHED_PLAN = vitprune.Plan(attention=(0, 3, 7, 8, 11), gelu=(2, 7, 8, 10, 11))


def run_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "--quiet", "tests/test_cuda.py"]
    try:
        return subprocess.run(command, cwd=workloads.ROOT, timeout=TESTS_SECONDS, check=False).returncode == 0
    except subprocess.TimeoutExpired:
        return False


def small_run(device: str, folder: Path) -> None:
    """Its folder has a `profile.json` that was measured on this device."""
    digits = read_digits()
    source = train_small_vit(digits, workloads.PROGRESS)
    settings = source.preprocessing
    options = {"mean": settings.mean, "std": settings.std, "crop_pct": settings.crop_pct, "batch_size": 256}
    options |= {"device": device, "time_limit": RUN_MINUTES, "speedup": 1.3, "log_folder": folder}
    print_result(vitprune.compress(source.module, digits, progress=workloads.PROGRESS, **options))  # type: ignore[arg-type]


def time_published_plan(device: str, pacer: Pacer) -> None:
    """Speed does not depend on the weights, so they are random. All tokens are kept, as published."""
    dense = timm.create_model(MODEL).eval().to(device)
    pruned, deployment = Pruner(dense).prune(PUBLISHED_PLAN), open_runtime(Config(device=device)).deployment
    for name, batch_size in product(("torch", "compile"), BATCH_SIZES):
        runtime = runtime_for(
            replace(deployment, runtime=name, batch_size=batch_size, dtype=half_precision(device))
        )
        if pacer.seconds_left < PAIR_SECONDS:
            print(f"Not measured, for lack of time: {runtime.deployment}")
            continue
        images = torch.randn(batch_size, *input_size(dense))
        timers = [runtime.build(each, input_size(dense)).timer(images) for each in (dense, pruned)]
        speedup = time_side_by_side(timers, REPEATS).speedup()
        print(f"Measured over dense on {runtime.deployment}: {workloads.speedup_text(speedup)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device, pacer = parser.parse_args().device, Pacer(TOTAL_SECONDS)
    open_runtime(Config(device=device))
    print(f"On {machine_name(device)}, with torch {torch.__version__}", flush=True)
    tests_pass = run_tests()
    small_run(device, workloads.ROOT / "runs")
    time_published_plan(device, pacer)
    if not tests_pass:
        raise VitpruneError("The CUDA tests failed or ran out of time. Their output is above.")


if __name__ == "__main__":
    workloads.run(main)
