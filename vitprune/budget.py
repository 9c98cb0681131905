"""The sample budget: how many images each step of a run works on, and for how long models are timed."""

import math
import statistics
import timeit
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.progress import NO_DEADLINE, Deadline
from vitprune.core.sequence import EXPECTED_STEPS
from vitprune.pruning.autocast import autocast, bfloat16_holds, has_bfloat16
from vitprune.pruning.layers import trace_calls
from vitprune.runtimes.eager import TorchEngine
from vitprune.workload import Workload

TIMED_IMAGES, TIMED_CALLS = 8, 4
# In a narrower model the casts cost what the products gain. A timing would decide differently in each run.
MIN_BFLOAT16_WIDTH = 128
GRID_EVALUATIONS = 10
MAX_TIMING_SECONDS = 12.0
EXPORT_SECONDS_PER_LAYER = 0.2
# The verdict's least timing, in calls of the dense model.
VERDICT_CALLS = 50
# On a noisy machine the verdict takes up to five timing windows, and on a quiet one a single window.
EXPECTED_WINDOWS = 4
# The full repair, the teacher's pass and about two epochs, in dense passes. No further search gains as much.
LEAST_FINETUNING_PASSES, MAX_RESERVED_SHARE = 10, 0.5


@dataclass(frozen=True)
class SampleBudget:
    """Upper bounds on the images of each step. The last three fields are forecasts for the deadlines."""

    bfloat16: bool
    quick_repair_images: int
    quick_selection_images: int
    replacement_images: int
    repair_images: int
    selection_images: int
    training_images: int
    timing_seconds: float
    selection_seconds: float
    least_finetuning_seconds: float
    verify_seconds: float


def choose_budget(
    workload: Workload, config: Config, levers: Collection[str], deadline: Deadline = NO_DEADLINE
) -> SampleBudget:
    """Bounds the activations that are kept, so that memory does not grow with the data; and then the time."""
    layout, seconds = workload.layout, deadline.seconds_left
    image_seconds = _seconds_per_image(workload, bfloat16=False)
    bfloat16 = _gains_from_autocast(workload)
    # Figures that are reported come from float32 passes; all other passes may use autocast.
    time_ratio = min(_seconds_per_image(workload, bfloat16=True) / image_seconds, 1) if bfloat16 else 1.0
    attempts = EXPECTED_STEPS if config.target.wants_fastest and not config.plan else 1
    has_grid = bool({"tokens", "resolution"} & set(levers))
    finalists = attempts * (len(config.searchers) + has_grid)
    evaluations = 4 * (layout.depth if layout else 12) + finalists * config.evaluations
    evaluations += attempts * has_grid * GRID_EVALUATIONS

    def images(most: float, least: int, time_share: float, passes: float) -> int:
        """As many as `passes` dense passes can cover in this share of the time."""
        return int(max(least, min(most, time_share * seconds / (passes * image_seconds))))

    calls = trace_calls(workload.pruner.view(Plan()), workload.batch(1))
    activations = sum(math.prod(call.outputs) for call in calls.values())
    # A transformer's repair keeps the residual stream; a channel repair keeps every layer's output.
    stream = layout.blocks[0].tokens * layout.blocks[0].width if layout else activations / 30
    most_quick, most_repaired = np.clip(4e6 / stream, 32, 256), np.clip(32e6 / stream, 128, 4_096)
    most_scored, most_selected, most_trained = 256.0, 2_000.0, 50_000.0
    if "width" in levers or not layout:
        most_quick = np.clip(1.2e8 / activations, 12, 2_048)
        most_repaired, most_scored = 4 * most_quick, 2 * most_quick
        most_selected, most_trained = max(2_000, 1e9 / activations), 200_000
    if workload.is_backbone:
        # Every token of these images is kept.
        most_selected, most_trained = np.clip(50e6 / stream, 64, 2_000), np.clip(250e6 / stream, 256, 50_000)

    quick_images = images(most_quick, 16, time_share=0.2, passes=1.5 * time_ratio * evaluations)
    selection_images = images(most_selected, 64, time_share=0.12, passes=1 + 3 * attempts + 0.7 * finalists)
    scored_images = int(min(math.ceil(1.5 * quick_images), most_scored))
    if workload.metric:
        # A metric needs every class, however rare.
        firsts = np.unique(workload.selection.labels[:selection_images], return_index=True)[1]
        scored_images = max(scored_images, int(firsts.max()) + 1)
    least_trained = max(64, 4 * len(workload.card.class_ids))
    training_images = images(most_trained, least_trained, time_share=0.1, passes=time_ratio)
    training_pass_seconds = min(training_images, len(workload.calibration)) * time_ratio * image_seconds
    timing_seconds = min(MAX_TIMING_SECONDS, 0.025 * seconds)
    verdict_seconds = max(timing_seconds, VERDICT_CALLS * workload.deployment.batch_size * image_seconds)
    test_seconds = 1.7 * len(workload.test) * image_seconds
    return SampleBudget(
        bfloat16=bfloat16,
        quick_repair_images=quick_images,
        quick_selection_images=scored_images,
        replacement_images=images(
            np.clip(12e6 / stream, 64, 1_024), 16, time_share=0.03, passes=0.5 + time_ratio
        ),
        repair_images=images(most_repaired, 16, time_share=0.15, passes=(1 + 2 * time_ratio) * finalists),
        selection_images=selection_images,
        training_images=training_images,
        timing_seconds=timing_seconds,
        selection_seconds=0.7 * min(selection_images, len(workload.selection)) * image_seconds,
        least_finetuning_seconds=min(
            LEAST_FINETUNING_PASSES * training_pass_seconds, MAX_RESERVED_SHARE * seconds
        ),
        verify_seconds=EXPORT_SECONDS_PER_LAYER * len(calls)
        + test_seconds
        + EXPECTED_WINDOWS * verdict_seconds,
    )


def _gains_from_autocast(workload: Workload) -> bool:
    width = max(block.width for block in workload.layout.blocks) if workload.layout else 0
    if width < MIN_BFLOAT16_WIDTH or not has_bfloat16(workload.pruner.device):
        return False
    family = workload.pruner.family
    return bfloat16_holds(lambda images: family.features_and_logits(images)[0], workload.batch(TIMED_IMAGES))


def _seconds_per_image(workload: Workload, bfloat16: bool) -> float:
    engine, batch = TorchEngine(workload.dense), workload.calibration.batch
    with autocast(workload.pruner.device, bfloat16):
        seconds = timeit.repeat(lambda: engine(batch(TIMED_IMAGES)), number=1, repeat=TIMED_CALLS)
    # The first call is cold, and any may meet a slowdown of the machine.
    return statistics.median_low(seconds) / TIMED_IMAGES
