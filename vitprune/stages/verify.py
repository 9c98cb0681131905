"""Verify: open what was written, score it on the test split, and time it beside the dense model."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Subset

from vitprune.core.card import Card
from vitprune.core.errors import VitpruneError
from vitprune.core.intervals import drop_interval, speedup_interval
from vitprune.core.plan import Floats, Plan
from vitprune.core.progress import Progress
from vitprune.core.result import ModelFigures, Result
from vitprune.core.storage import write_json
from vitprune.core.target import BYTES_PER_MB
from vitprune.outputs.run_folder import CHANGES, ONNX, WEIGHTS, RunFolder
from vitprune.pruning.score import Images, Reference, Score, are_features, run_over, size
from vitprune.pruning.sizes import count_macs, count_parameters
from vitprune.runtimes import onnx
from vitprune.runtimes.runners import Runner, open_runner, torch_runner
from vitprune.runtimes.timing import Repeats, time_pair
from vitprune.stages.changes import Tested, find_changes
from vitprune.stages.lab import Lab
from vitprune.stages.load import with_checked_test
from vitprune.stages.saved import read_card, read_model

VERDICT_MIN_ROUNDS, VERDICT_SPELLS = 25, 5
# Relative to the greatest logit. Rounding stays far below this, and a wrong graph far above.
EXPORT_TOLERANCE = 1e-2
EXPORT_IMAGES = 5
TEST_PART = 64


def verify(result: Result, folder: RunFolder, lab: Lab, progress: Progress) -> Result:
    """`result`, with the measurements and the verdict filled in."""
    workload, card = with_checked_test(lab.workload, progress), read_card(folder.path)
    dense = open_runner(workload.surgeon.dense, workload.deployment, workload.input_size)
    plan, model = card.plan, read_model(folder.path).to(workload.deployment.device)
    test_images = workload.test.at(plan.image_size)
    runners = {WEIGHTS: torch_runner(model), ONNX: onnx.open_session(folder.path / ONNX, workload.deployment)}
    check_export(runners, workload.selection.at(plan.image_size).batch(EXPORT_IMAGES), plan, folder)
    verified_file = ONNX if workload.deployment.runtime == "onnx" else WEIGHTS
    pruned = runners[verified_file]

    dense_score, pruned_score, classes = _test(dense, pruned, workload.test, test_images, progress)
    tested = Tested(dense, workload.test, dense_score), Tested(pruned, test_images, pruned_score)
    write_json(folder.path / CHANGES, find_changes(*tested, classes, card.labels))
    drop_points = drop_interval(dense_score.correct, pruned_score.correct)
    repeats = Repeats(lab.effort.timing_seconds, VERDICT_MIN_ROUNDS)
    dense_call, pruned_call = lab.stopwatch.bind(dense), lab.stopwatch.bind(pruned, plan.image_size)
    dense_ms, pruned_ms = time_pair(dense_call, pruned_call, repeats, VERDICT_SPELLS, progress).T
    speedup = speedup_interval(dense_ms, pruned_ms)

    size_bytes = (folder.path / WEIGHTS).stat().st_size
    result = replace(
        result,
        verified_file=verified_file,
        dense=figures(workload.dense, workload.card, dense_score, dense_ms, workload.layout.size_bytes),
        pruned=figures(model, card, pruned_score, pruned_ms, size_bytes),
        speedup=speedup,
        drop_points=drop_points,
        images=workload.counts,
        inputs_digest=workload.inputs_digest,
    )
    return with_verdict(result)


def figures(model: nn.Module, card: Card, score: Score, times_ms: Floats, size_bytes: int) -> ModelFigures:
    median_ms, p95_ms = np.percentile(times_ms, [50, 95]).tolist()
    params, macs = count_parameters(model), count_macs(model, card.input_shape)
    return ModelFigures(score.accuracy, score.agreement, median_ms, p95_ms, params, macs, size_bytes)


def with_verdict(result: Result) -> Result:
    target, plan, dense, pruned = result.target, result.plan, result.dense, result.pruned
    assert plan and dense and pruned and result.speedup and result.drop_points
    is_met = (
        (target.speedup is None or result.speedup.low >= target.speedup)
        and (target.max_drop is None or result.drop_points.measured <= target.max_drop)
        and target.budget in (None, len(plan.attention) + len(plan.gelu))
        and (target.max_size_mb is None or pruned.size_bytes <= target.max_size_mb * BYTES_PER_MB)
        and (target.fewer_params is None or 100 * (1 - pruned.params / dense.params) >= target.fewer_params)
    )
    return replace(result, target_met=is_met)


def _test(
    dense: Runner, pruned: Runner, images: Images, pruned_images: Images, progress: Progress
) -> tuple[Score, Score, list[int]]:
    """Both scores, and each image's right answer.

    A part at a time, for a backbone's outputs on all the images would not fit in memory.
    """
    classes: list[int] = []
    dense_scores, pruned_scores, everything = [], [], range(size(images))
    for start in progress.track("Testing both models", everything[::TEST_PART]):
        part = everything[start : start + TEST_PART]
        reference = Reference(*run_over(dense, Subset(images, part), "cpu"))
        dense_scores.append(reference.score(reference.dense_logits))
        pruned_scores.append(reference.score(run_over(pruned, Subset(pruned_images, part), "cpu")[0]))
        classes += [] if are_features(reference.dense_logits) else reference.answers.tolist()
    return Score.joined(dense_scores), Score.joined(pruned_scores), classes


def check_export(runners: dict[str, Runner], images: Tensor, plan: Plan, folder: RunFolder) -> None:
    expected, exported = (runners[name](images).cpu() for name in (WEIGHTS, ONNX))
    errors = (exported - expected).abs().reshape(len(images), -1).amax(dim=1)
    # Rounding can tip a near tie between two merges on the odd image.
    if not (errors.median() if plan.merge else errors.max()) <= EXPORT_TOLERANCE * expected.abs().max():
        raise VitpruneError(
            f"{folder.path / ONNX} does not compute what {WEIGHTS} does. Use that file instead."
        )
