"""The work of `vitprune latency`: a table that is measured here, or a bundle that measures it elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from vitprune.budget import choose_budget
from vitprune.compression.layer_tables import measure_tables
from vitprune.compression.model_timing import time_plans, timing_probes, with_checked_timings
from vitprune.compression.space import SearchSpace
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.layout import REMOVED
from vitprune.core.plan import Plan
from vitprune.core.profile import LatencyTable
from vitprune.core.progress import Progress
from vitprune.evaluator.conversions import Conversion, conversions_on
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.load import load
from vitprune.pruning.sizes import structure
from vitprune.runtimes.base import open_runtime
from vitprune.runtimes.devices import deployed_as, machine_name
from vitprune.store.latency_bundle import Bundled, write_bundle
from vitprune.store.run_folder import check_empty, check_writable
from vitprune.workload import Objects, Workload

NOISE_IMAGES, NOISE_SIDE = 20, 64


class Draft(NamedTuple):
    """A table with this machine's kernel times, and the whole models that are yet to be timed for it."""

    table: LatencyTable
    plans: list[Plan]
    baselines: list[Conversion]
    evaluator: Evaluator


def measure_latency_table(config: Config, progress: Progress) -> LatencyTable:
    """Times a model's kernels and some of its pruned forms. Speed does not depend on the images."""
    with _drafted(config, progress) as (table, plans, baselines, evaluator):
        built = ((each.name, each.build(evaluator.workload)[0]) for each in baselines)
        return replace(
            table,
            profile=with_checked_timings(table.profile, time_plans(evaluator, plans)),
            baselines={name: evaluator.speedup_of(engine).measured for name, engine in built},
        )


def bundle_latency_table(config: Config, out: Path, progress: Progress) -> LatencyTable:
    """Writes the models of a table into a folder, for its script to time. Returns the unfinished table."""
    if config.runtime not in ("onnx", "openvino") or config.device != "cpu":
        raise InputError(
            "--bundle is for a CPU without torch. Give --runtime onnx or openvino, and no --device."
        )
    check_writable("--bundle", out)
    check_empty(out, "--bundle")
    with _drafted(config, progress) as (table, plans, baselines, evaluator):
        workload = evaluator.workload

        def shape(plan: Plan) -> tuple[int, ...]:
            return (config.batch_size, *workload.card.pruned(plan).input_shape)

        def models() -> Iterator[Bundled]:
            yield Bundled(evaluator.dense_engine, shape(Plan()), Plan())
            yield from (Bundled(each.build(workload)[0], shape(Plan()), each.name) for each in baselines)
            for plan in progress.track("Writing the models", plans):
                yield Bundled(evaluator.unrepaired_engine(plan), shape(plan), plan)

        write_bundle(out, table, models(), config.num_threads)
    return table


@contextmanager
def _drafted(config: Config, progress: Progress) -> Iterator[Draft]:
    """A context that has the deployment's settings, and gives the table's draft."""
    space, runtime = SearchSpace(config, progress), open_runtime(config)
    with deployed_as(runtime.deployment):
        workload = replace(_load_with_noise(config, progress), runtime=runtime, needs_head=False)
        space.check_workload(workload)
        evaluator = Evaluator(workload, choose_budget(workload, config, space.levers), progress)
        profile = measure_tables(evaluator, config, space.levers)
        plans = timing_probes(profile, config.seed, space.image_sizes(workload), "tokens" in space.levers)
        baselines = [each for each in conversions_on(runtime) if each.is_int8 and "bits" in space.levers]
        groups = tuple(replace(each, errors=(0,) * (REMOVED + 1)) for each in profile.groups)
        profile = replace(profile, accuracy=0, groups=groups, images=None)
        table = LatencyTable(structure(workload.dense), machine_name(config.device), profile)
        yield Draft(table, plans, baselines, evaluator)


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
