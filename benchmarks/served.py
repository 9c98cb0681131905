"""Checks a run's speed-up by timing its file and the best baseline's, each alone in a new process."""

import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.workloads import best_conversion
from vitprune.core.card import WEIGHTS
from vitprune.core.config import Config
from vitprune.core.deployment import PRECISION_HINTS, Deployment
from vitprune.core.progress import SILENT
from vitprune.core.result import Result
from vitprune.core.scratch import scratch_folder
from vitprune.loading.load import load
from vitprune.workload import Objects

ALTERNATIONS = 3
# A model with a fallback needs more, since its time depends on the image.
IMAGES, FALLBACK_IMAGES = 50, 500


def speedup_alone(result: Result, config: Config, given: Objects) -> float | None:
    """Returns the median speed-up over the best baseline, if the run delivered another exported file."""
    if result.best_baseline in (None, result.found_by) or result.verified_file == WEIGHTS:
        return None
    workload = load(replace(config, student=None), SILENT, given)
    best = best_conversion(config, result)
    if best.runtime.file == WEIGHTS:
        return None
    with scratch_folder() as folder:

        def command(file: Path, deployment: Deployment, count: int) -> tuple[str, ...]:
            places = np.linspace(0, len(workload.test) - 1, count, dtype=int).tolist()
            np.save(images := f"{folder}/{count}.npy", [workload.test[each][0].numpy() for each in places])
            settings = file, deployment.threads, PRECISION_HINTS[deployment.dtype], images
            return sys.executable, str(Path(__file__).with_name("alone.py")), *map(str, settings)

        best.build(workload)[0].save(baseline := Path(folder, best.runtime.file), {})
        delivered = Path(str(result.folder), str(result.verified_file))
        slow = command(baseline, best.runtime.deployment, IMAGES)
        fast = command(delivered, result.deployment, FALLBACK_IMAGES if result.fallback else IMAGES)
        speedups = []
        for turn in range(ALTERNATIONS):
            ms = {
                each: float(subprocess.check_output(each))
                for each in ((fast, slow) if turn % 2 else (slow, fast))
            }
            speedups.append(ms[slow] / ms[fast])
        return statistics.median(speedups)
