"""The choice of a run's budget: the counts that fit its memory and its time limit."""

import math
import statistics
from collections.abc import Collection

import numpy as np
from torch import Tensor, nn

from vitprune.core.budget import MAX_TABLE_IMAGES, Budget
from vitprune.core.config import DEPTH_ENV, JOINT_ENV, Config
from vitprune.core.plan import Plan
from vitprune.core.sequence import images_to_confirm
from vitprune.pruning.autocast import autocast, bfloat16_holds, has_bfloat16
from vitprune.pruning.layers import trace_calls
from vitprune.pruning.tasks.base import has_labels
from vitprune.runtimes.devices import on_device
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.timing import Timer, wall_clock
from vitprune.workload import Workload

TIMED_IMAGES, TIMED_CALLS = 8, 4
# In a narrower model the casts cost what the products gain. A timing would decide differently in each run.
MIN_BFLOAT16_WIDTH = 128
MAX_TIMING_SECONDS = 12.0
EXPORT_SECONDS_PER_LAYER = 0.2
# The verdict's least timing, in calls of the dense model.
VERDICT_CALLS = 50
# On a noisy machine the verdict takes up to five timing windows, and a run must end on time even there.
EXPECTED_WINDOWS = 5
# The share of the time for the teacher's outputs, and the most views of an image that it is spent on.
TEACHER_SHARE, MAX_VIEWS, EPOCHS_PER_VIEW = 0.06, 16, 2
# In each environment, the share of the time for evaluations, and the dense passes that one takes.
EVALUATION_COSTS = {DEPTH_ENV: (0.2, 1.5), JOINT_ENV: (0.03, 3)}
# What an evaluation takes besides, to copy the model.
EVALUATION_SECONDS = 0.5
# Further views are stored only while all of them come to fewer outputs than this.
MAX_STORED_OUTPUTS = 100_000
MAX_PROBES = 10_000
# Beside its probes, a cut's profile and search take about so many evaluations, and time so many models.
CUT_EVALUATIONS, CUT_TIMINGS = 25, 10
# The dense passes over each of a repair's images, which the ranking of the channels also goes through.
CUT_PASSES = 6
# With less time than this, the searchers get a part of their steps and trials.
FULL_SEARCH_SECONDS = 400
# The baselines that are scored for their table: a plain and a tuned int8 model on each of two runtimes.
SCORED_BASELINES = 4


def choose_budget(
    workload: Workload, config: Config, levers: Collection[str], seconds: float = math.inf
) -> Budget:
    """Bounds the activations that are kept, so that memory does not grow with the data; and then the time."""
    layout, (evaluation_share, evaluation_passes) = workload.layout, EVALUATION_COSTS[config.env]
    image_seconds = _seconds_per_image(workload, bfloat16=False)
    bfloat16 = _gains_from_autocast(workload)
    timed_seconds = _deployed_seconds_per_image(workload, image_seconds)
    deployed_seconds = max(timed_seconds, image_seconds)
    # Figures that are reported come from float32 passes; all other passes may use autocast.
    time_ratio = min(_seconds_per_image(workload, bfloat16=True) / image_seconds, 1) if bfloat16 else 1.0
    finalists = len(config.searchers)
    evaluations = 4 * (layout.depth if layout else 12) + finalists * config.evaluations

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

    # A quantized plan is scored as an engine.
    trial_passes = evaluation_passes * time_ratio + ("bits" in levers) * max(
        deployed_seconds / image_seconds - 1, 0
    )
    quick_images = images(most_quick, 16, time_share=evaluation_share, passes=trial_passes * evaluations)
    selection_passes = 1 + 0.7 * finalists * deployed_seconds / image_seconds
    # However short the time, no step could pass on too few images. Twice the fewest allow an error.
    confirming = 2 * images_to_confirm(config.max_drop) if config.bounds_loss and config.max_drop else 0
    least_selected = max(64, int(min(confirming, most_selected)))
    selection_images = images(most_selected, least_selected, time_share=0.12, passes=selection_passes)
    scored_images = int(min(math.ceil(1.5 * quick_images), most_scored))
    if workload.metric:
        # A metric needs every class, however rare.
        firsts = np.unique(workload.selection.labels[:selection_images], return_index=True)[1]
        scored_images = max(scored_images, int(firsts.max()) + 1)
    # Labels serve only if they cover every class.
    is_labelled = has_labels(workload.calibration.labels[0])
    least_trained = max(64, 4 * len(workload.card.class_ids) * is_labelled)
    training_images = images(most_trained, least_trained, time_share=0.1, passes=time_ratio)
    training_pass_seconds = min(training_images, len(workload.calibration)) * time_ratio * image_seconds
    views = min(
        MAX_VIEWS, TEACHER_SHARE * seconds / training_pass_seconds, config.most_epochs / EPOCHS_PER_VIEW
    )
    views = min(
        views,
        MAX_STORED_OUTPUTS / min(training_images, len(workload.calibration) + len(workload.unlabelled or ())),
    )
    takes_views = len(workload.card.input_shape) == 3 and not workload.is_backbone
    evaluation_seconds = EVALUATION_SECONDS + trial_passes * quick_images * image_seconds
    probes = int(min(evaluation_share * seconds / evaluation_seconds, MAX_PROBES))
    export_seconds = EXPORT_SECONDS_PER_LAYER * len(calls)
    # Only a limit on speed needs a narrow interval to confirm it.
    timing_seconds = min(MAX_TIMING_SECONDS, (0.01 if config.target.wants_fastest else 0.025) * seconds)
    verdict_seconds = max(timing_seconds, VERDICT_CALLS * workload.deployment.batch_size * timed_seconds)
    repair_images = images(most_repaired, 16, time_share=0.15, passes=(1 + 2 * time_ratio) * finalists)
    cut_seconds = (
        (probes + CUT_EVALUATIONS) * evaluation_seconds
        + CUT_TIMINGS * (export_seconds + timing_seconds / 3)
        + CUT_PASSES * repair_images * time_ratio * image_seconds
    )
    test_seconds = 2 * len(workload.test) * deployed_seconds
    return Budget(
        bfloat16=bfloat16,
        quick_repair_images=quick_images,
        quick_selection_images=scored_images,
        replacement_images=images(
            np.clip(12e6 / stream, 64, 1_024), 16, time_share=0.03, passes=0.5 + time_ratio
        ),
        repair_images=repair_images,
        selection_images=selection_images,
        training_images=training_images,
        views=max(int(views), 1) if takes_views else 1,
        probes=probes,
        search_effort=min(seconds / FULL_SEARCH_SECONDS, 1.0),
        timing_seconds=timing_seconds,
        image_seconds=time_ratio * image_seconds,
        step_seconds=2 * export_seconds + timing_seconds,
        cut_seconds=cut_seconds,
        verify_seconds=export_seconds + test_seconds + EXPECTED_WINDOWS * verdict_seconds,
        table_images=images(
            MAX_TABLE_IMAGES, 64, time_share=0.03, passes=SCORED_BASELINES * deployed_seconds / image_seconds
        ),
    )


def _gains_from_autocast(workload: Workload) -> bool:
    if workload.layout:
        width = max(block.width for block in workload.layout.blocks)
    else:
        width = max(
            (each.out_channels for each in workload.dense.modules() if isinstance(each, nn.Conv2d)), default=0
        )
    if width < MIN_BFLOAT16_WIDTH or not has_bfloat16(workload.pruner.device):
        return False

    def features(images: Tensor) -> Tensor:
        if workload.layout:
            return workload.pruner.family.features_and_logits(images)[0]
        return workload.dense(images).reshape(len(images), -1)

    return bfloat16_holds(features, workload.batch(TIMED_IMAGES))


def _deployed_seconds_per_image(workload: Workload, image_seconds: float) -> float:
    """Returns the dense model's time where engines are scored, tested and timed, which may be elsewhere."""
    deployment = workload.deployment
    model = on_device(workload.dense, deployment.device)
    if deployment.device == "cpu":
        return image_seconds if model is workload.dense else _seconds_per_image(workload, False, model)
    # An accelerator takes about as long for a few images as for many, so only the real batch tells its time.
    timer = TorchEngine(model).timer(workload.calibration.batch(deployment.batch_size))
    return _usual_seconds(timer) / deployment.batch_size


def _seconds_per_image(workload: Workload, bfloat16: bool, model: nn.Module | None = None) -> float:
    engine, batch = TorchEngine(workload.dense if model is None else model), workload.calibration.batch
    with autocast(workload.pruner.device, bfloat16):
        return _usual_seconds(wall_clock(lambda: engine(batch(TIMED_IMAGES)))) / TIMED_IMAGES


def _usual_seconds(timer: Timer) -> float:
    # The first call is cold, and any may meet a slowdown of the machine.
    return statistics.median_low(timer() for _ in range(TIMED_CALLS))
