"""How many images each step of a run works on, and for how long models are timed."""

import math
import statistics
import timeit
from dataclasses import dataclass

from vitprune.core.config import Config
from vitprune.core.progress import Deadline
from vitprune.pruning.families import adapt
from vitprune.pruning.precision import bfloat16_holds, has_bfloat16, rounding
from vitprune.runtimes.runners import torch_runner
from vitprune.stages.load import Workload

PACE_IMAGES, PACE_CALLS = 8, 4
# In a small model the casts cost more than the products gain.
LEAST_BFLOAT16_GAIN = 1.3
GRID_EVALUATIONS = 10
MOST_TIMING_SECONDS = 12.0
# What the ONNX exporter takes for each block, and what the verdict's least timing takes in dense calls.
EXPORT_SECONDS_PER_BLOCK = 0.7
VERDICT_CALLS = 50
# On a noisy machine the verdict takes up to five spells of timing, and on a quiet one a single spell.
EXPECTED_SPELLS = 3


@dataclass(frozen=True)
class Effort:
    """Image counts are upper bounds. The last two fields are forecasts, by which a deadline is shared out."""

    bfloat16: bool
    quick_repair_images: int
    quick_selection_images: int
    stand_in_images: int
    repair_images: int
    selection_images: int
    lesson_images: int
    timing_seconds: float
    selection_seconds: float
    verify_seconds: float


def choose_effort(workload: Workload, config: Config, attempts: int, deadline: Deadline) -> Effort:
    """Bounds the activations that are kept, so that memory does not grow with the data; then the time.

    `attempts` is how many times a plan will be searched for and recovered.
    """
    block, counts = workload.layout.blocks[0], workload.counts
    image_seconds = _seconds_per_image(workload, bfloat16=False)
    rounded_seconds = _seconds_per_image(workload, bfloat16=True) if _may_round(workload) else math.inf
    bfloat16 = rounded_seconds * LEAST_BFLOAT16_GAIN < image_seconds
    # Figures that are reported come from float32 passes; all other passes may be rounded.
    pace = rounded_seconds / image_seconds if bfloat16 else 1.0
    seconds = deadline.seconds_left
    finalists = attempts * (len(config.searchers) + config.varies_setting)
    evaluations = 4 * workload.layout.depth + finalists * config.evaluations
    evaluations += attempts * config.varies_setting * GRID_EVALUATIONS

    def images(most: float, least: int, time_share: float, passes: float) -> int:
        """As many as `passes` dense passes can cover in this share of the time."""
        return int(max(least, min(most, time_share * seconds / (passes * image_seconds))))

    def fitting(activations: float, least: int, most: int) -> float:
        return max(least, min(most, activations / (block.tokens * block.width)))

    quick_images = images(fitting(4e6, 32, 256), 16, time_share=0.2, passes=1.5 * pace * evaluations)
    most_selected, most_lessons = 2_000.0, 50_000.0
    if workload.card.task == "features":
        # Every token of these images is kept.
        most_selected, most_lessons = fitting(50e6, 64, 2_000), fitting(250e6, 256, 50_000)
    selection_images = images(most_selected, 64, time_share=0.12, passes=1 + 3 * attempts + 0.7 * finalists)
    timing_seconds = min(MOST_TIMING_SECONDS, 0.025 * seconds)
    verdict_seconds = max(timing_seconds, VERDICT_CALLS * workload.deployment.batch_size * image_seconds)
    export_seconds = EXPORT_SECONDS_PER_BLOCK * (workload.layout.depth + 2)
    return Effort(
        bfloat16=bfloat16,
        quick_repair_images=quick_images,
        quick_selection_images=min(math.ceil(1.5 * quick_images), 256),
        stand_in_images=images(fitting(12e6, 64, 1_024), 16, time_share=0.03, passes=0.5 + pace),
        repair_images=images(
            fitting(32e6, 128, 4_096), 16, time_share=0.15, passes=(1 + 2 * pace) * finalists
        ),
        selection_images=selection_images,
        lesson_images=images(
            most_lessons, max(64, 4 * len(workload.card.labels)), time_share=0.1, passes=pace
        ),
        timing_seconds=timing_seconds,
        selection_seconds=0.7 * min(selection_images, counts.selection) * image_seconds,
        verify_seconds=export_seconds + 1.7 * counts.test * image_seconds + EXPECTED_SPELLS * verdict_seconds,
    )


def _may_round(workload: Workload) -> bool:
    dense, device = workload.surgeon.dense, workload.surgeon.device
    if not has_bfloat16(device):
        return False
    return bfloat16_holds(adapt(dense).features, workload.calibration.batch(PACE_IMAGES).to(device))


def _seconds_per_image(workload: Workload, bfloat16: bool) -> float:
    run, batch = torch_runner(workload.surgeon.dense), workload.calibration.batch
    with rounding(workload.surgeon.device, bfloat16):
        seconds = timeit.repeat(lambda: run(batch(PACE_IMAGES)), number=1, repeat=PACE_CALLS)
    # The first call is cold, and any may meet a slow spell.
    return statistics.median_low(seconds) / PACE_IMAGES
