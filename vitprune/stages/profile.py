"""Profile: the measurements that the predictors are fitted to, on this machine or on the target device."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from vitprune.baselines.table import Baselines
from vitprune.budget import choose_budget
from vitprune.core.config import ALL_LEVERS, Config
from vitprune.core.device_table import DeviceTable
from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.evaluator.evaluator import Evaluator
from vitprune.outputs.run_folder import PROFILE
from vitprune.outputs.summary import baselines_text
from vitprune.pruning.sizes import structure
from vitprune.run import Run
from vitprune.runtimes.base import open_runtime
from vitprune.runtimes.devices import machine_name, torch_threads
from vitprune.spaces import SPACES
from vitprune.spaces.base import P, SearchSpace
from vitprune.stages.load import load
from vitprune.workload import Objects, Workload

NOISE_IMAGES, NOISE_SIDE = 20, 64


def measure_baselines(space: SearchSpace, evaluator: Evaluator, run: Run) -> Baselines:
    """The baselines, whose table is shown at once. They may choose the runtime."""
    with run.stage("baselines"):
        run.open_folder()
        baselines = Baselines(evaluator, run)
        shown = replace(
            evaluator.new_result(run.config),
            baselines=baselines.figures(),
            best_baseline=baselines.best.conversion.name,
        )
        run.log.figures(baselines_text(shown))
        for correction in baselines.corrections():
            run.log.note(correction)
        runtime = baselines.runtime
        evaluator.deploy_on(runtime, baselines.engine(baselines.in_float(runtime)))
        # Plans are timed beside the model that the verdict will time them beside.
        target = run.config.target
        row = (
            baselines.best
            if run.config.optimize and target.wants_fastest
            else baselines.reference(target, runtime)
        )
        evaluator.reference = baselines.engine(row), row.over(baselines.in_float(runtime)).measured
        space.check_workload(evaluator.workload)
        # The search sees only the proxy's int8, and would cut other layers to make up for the runtime's.
        is_free = run.config.levers == ALL_LEVERS and not (target.max_size_mb or run.config.profile)
        if is_free and evaluator.has_proxy and baselines.is_int8_slower():
            space.levers = tuple(each for each in space.levers if each != "bits")
            run.log.note("This runtime was measured to be slower in int8, so no layer is quantized.")
    return baselines


def measure_profile(space: SearchSpace[P], evaluator: Evaluator | None, run: Run) -> P:
    """Returns the run's profile. Without an evaluator, it is the stored one."""
    with run.stage("profile"):
        if evaluator:
            profile = space.measure_profile(evaluator, run)
        else:
            assert space.stored
            profile = space.with_table(space.stored) if space.table else space.stored
            if run.runtime.deployment != profile.deployment:
                run.log.note(
                    f"These predictions hold for the profile's deployment alone: {profile.deployment}."
                )
        # A profile that took long is kept, even if it shows the target to be out of reach.
        if run.journal.folder:
            run.write(PROFILE, profile)
    return profile


def measure_device_table(config: Config, progress: Progress) -> DeviceTable:
    """The file of `vitprune latency`. Speed does not depend on the images, so they are noise."""
    space, runtime = SPACES[config.env](config, progress), open_runtime(config)
    deployment = runtime.deployment
    with torch_threads(deployment.threads):
        workload = replace(_load_with_noise(config, progress), runtime=runtime)
        space.check_workload(workload)
        evaluator = Evaluator(
            replace(workload, needs_head=False), choose_budget(workload, config, space.levers), progress
        )
        fields: dict[str, Any] = space.measure_table(evaluator)
    return DeviceTable(
        workload.model_name, structure(workload.dense), machine_name(config.device), deployment, **fields
    )


def _load_with_noise(config: Config, progress: Progress) -> Workload:
    pixels = np.random.default_rng(0).integers(0, 256, (NOISE_IMAGES, NOISE_SIDE, NOISE_SIDE, 3), np.uint8)
    images, config = list(map(Image.fromarray, pixels)), replace(config, finetunes_demo=False)
    try:
        return load(config, progress, Objects(dataset=images))
    except InputError:
        # Without labels a model keeps its head; one that has none needs classes. Other faults recur.
        return load(
            config, progress, Objects(dataset=[(image, index % 2) for index, image in enumerate(images)])
        )
