"""How many images each step of a run works on, and for how long models are timed."""

import math
import time
from dataclasses import dataclass

from vitprune.core.config import Config
from vitprune.core.progress import Deadline
from vitprune.runtimes.runners import torch_runner
from vitprune.stages.load import Workload

PACE_IMAGES = 8
GRID_EVALUATIONS = 10
# What the ONNX exporter takes for each block, and what the verdict's least timing takes in dense calls.
EXPORT_SECONDS_PER_BLOCK = 0.7
VERDICT_CALLS = 50


@dataclass(frozen=True)
class Effort:
    """Image counts are upper bounds. The last two fields are forecasts, by which a deadline is shared out."""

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
    image_seconds = _seconds_per_image(workload)
    seconds = deadline.seconds_left
    finalists = attempts * (len(config.searchers) + config.varies_setting)
    evaluations = 4 * workload.layout.depth + finalists * config.evaluations
    evaluations += attempts * config.varies_setting * GRID_EVALUATIONS

    def images(most: float, least: int, time_share: float, passes: float) -> int:
        """As many as `passes` dense passes can cover in this share of the time."""
        return int(max(least, min(most, time_share * seconds / (passes * image_seconds))))

    def fitting(activations: float, least: int, most: int) -> float:
        return max(least, min(most, activations / (block.tokens * block.width)))

    quick_images = images(fitting(4e6, 32, 256), 16, time_share=0.2, passes=1.5 * evaluations)
    selection_images = images(2_000, 64, time_share=0.12, passes=1 + 3 * attempts + 0.7 * finalists)
    timing_seconds = min(12.0, 0.025 * seconds)
    verdict_seconds = max(timing_seconds, VERDICT_CALLS * workload.deployment.batch_size * image_seconds)
    export_seconds = EXPORT_SECONDS_PER_BLOCK * (workload.layout.depth + 2)
    return Effort(
        quick_repair_images=quick_images,
        quick_selection_images=min(math.ceil(1.5 * quick_images), 256),
        stand_in_images=images(fitting(12e6, 64, 1_024), 16, time_share=0.03, passes=1.5),
        repair_images=images(fitting(32e6, 128, 4_096), 16, time_share=0.15, passes=3 * finalists),
        selection_images=selection_images,
        lesson_images=images(50_000, max(64, 4 * len(workload.card.labels)), time_share=0.1, passes=1),
        timing_seconds=timing_seconds,
        selection_seconds=0.7 * min(selection_images, counts.selection) * image_seconds,
        verify_seconds=export_seconds + 1.7 * counts.test * image_seconds + verdict_seconds,
    )


def _seconds_per_image(workload: Workload) -> float:
    run = torch_runner(workload.surgeon.dense)
    run(workload.calibration.batch(PACE_IMAGES))
    started = time.perf_counter()
    run(workload.calibration.batch(PACE_IMAGES))
    return (time.perf_counter() - started) / PACE_IMAGES
