"""The measurement of `vitprune latency`, on the target device."""

from dataclasses import replace

import numpy as np
from PIL import Image

from vitprune.budget import choose_budget
from vitprune.compression.layer_tables import measure_tables
from vitprune.compression.model_timing import time_plans, timing_probes, with_checked_timings
from vitprune.compression.space import SearchSpace
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.layout import REMOVED
from vitprune.core.profile import LatencyTable
from vitprune.core.progress import Progress
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.load import load
from vitprune.pruning.sizes import structure
from vitprune.runtimes.base import open_runtime
from vitprune.runtimes.devices import machine_name, torch_threads
from vitprune.workload import Objects, Workload

NOISE_IMAGES, NOISE_SIDE = 20, 64


def measure_latency_table(config: Config, progress: Progress) -> LatencyTable:
    """Times a model's kernels and some of its pruned forms. Speed does not depend on the images."""
    space, runtime = SearchSpace(config, progress), open_runtime(config)
    with torch_threads(runtime.deployment.threads):
        workload = replace(_load_with_noise(config, progress), runtime=runtime, needs_head=False)
        space.check_workload(workload)
        evaluator = Evaluator(workload, choose_budget(workload, config, space.levers), progress)
        profile = measure_tables(evaluator, config, space.levers)
        plans = timing_probes(profile, config.seed, space.image_sizes(workload), "tokens" in space.levers)
        profile = with_checked_timings(profile, time_plans(evaluator, plans))
    groups = tuple(replace(each, errors=(0,) * (REMOVED + 1)) for each in profile.groups)
    profile = replace(profile, accuracy=0, groups=groups, images=None)
    return LatencyTable(structure(workload.dense), machine_name(config.device), profile)


def _load_with_noise(config: Config, progress: Progress) -> Workload:
    pixels = np.random.default_rng(0).integers(0, 256, (NOISE_IMAGES, NOISE_SIDE, NOISE_SIDE, 3), np.uint8)
    images = list(map(Image.fromarray, pixels))
    try:
        return load(config, progress, Objects(dataset=images))
    except InputError:
        # Without labels a model keeps its head; one that has none needs classes. Other faults recur.
        return load(
            config, progress, Objects(dataset=[(image, index % 2) for index, image in enumerate(images)])
        )
