"""Verify: write the model, open it again, score it on the test split, and time it beside the dense model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Subset

from vitprune.artifacts.changes import Tested, find_changes
from vitprune.artifacts.model_files import read_model, write_weights
from vitprune.core.card import CARD, WEIGHTS, Card, ModelCard
from vitprune.core.changes import Changes
from vitprune.core.errors import VitpruneError
from vitprune.core.intervals import drop_interval, speedup_interval
from vitprune.core.plan import Floats, Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import Estimate, ImageCounts, ModelFigures, Result
from vitprune.core.storage import to_json
from vitprune.core.target import BYTES_PER_MB
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.inputs.images import ImageSet
from vitprune.loading.data import with_checked_test
from vitprune.outputs.run_folder import CHANGES
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import Reference, Score
from vitprune.pruning.sizes import count_macs, count_parameters
from vitprune.run import Run
from vitprune.runtimes.base import Engine
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.onnx import OnnxRuntime
from vitprune.runtimes.timing import Repeats, time_pair
from vitprune.workload import Workload

VERDICT_MIN_ROUNDS, VERDICT_WINDOWS = 25, 5
# Relative to the greatest logit. Rounding errors stay far below this, and a wrong graph far above.
EXPORT_TOLERANCE = 1e-2
EXPORT_IMAGES = 5
# A backbone's outputs on all the test images would not fit in memory.
BACKBONE_TEST_PART = 64


def verify(result: Result, candidate: Candidate, evaluator: Evaluator, run: Run) -> Result:
    """`result`, with the measurements and the verdict filled in."""
    with run.stage("verify"):
        workload = with_checked_test(evaluator.workload, run.log)
        plan = candidate.plan
        folder = run.open_folder()
        card = workload.card.pruned(plan)
        model = _write(folder, candidate.model, card, evaluator)
        dense = workload.float_engine(workload.dense, Plan())
        pruned = workload.runtime.open(folder, lambda: model)

        (dense_score, score), drop_points, changes = _test(dense, pruned, plan, workload, run.log)
        if changes:
            run.write(CHANGES, changes)
        timers = evaluator.timer(dense), evaluator.timer(pruned, plan.image_size)
        repeats = Repeats(evaluator.budget.timing_seconds, VERDICT_MIN_ROUNDS)
        dense_ms, pruned_ms = time_pair(*timers, repeats, VERDICT_WINDOWS, run.log).T
        counts = map(len, (workload.calibration, workload.selection, workload.test, workload.splits.skipped))
        result = replace(
            result,
            recovery=candidate.recovery,
            verified_file=workload.runtime.file,
            dense=_figures(workload.dense, workload.card, dense, dense_score, dense_ms),
            pruned=_figures(model, card, pruned, score, pruned_ms),
            speedup=speedup_interval(dense_ms, pruned_ms),
            drop_points=drop_points,
            images=ImageCounts(*counts),
            inputs_digest=workload.inputs_digest,
        )
    return replace(result, target_met=_meets_target(result))


def _write(folder: Path, trained: nn.Module, card: Card, evaluator: Evaluator) -> nn.Module:
    """Writes the weights, `model.onnx` and the runtime's own file. Returns the model as it loads again."""
    workload, plan = evaluator.workload, card.plan
    write_weights(folder, trained, card)
    model = read_model(folder, workload.dense).to(workload.pruner.device)
    images = workload.selection.at(plan.image_size).batch(EXPORT_IMAGES)
    portable = OnnxRuntime(replace(workload.deployment, device="cpu", runtime="onnx"))
    for file, runtime in {each.file: each for each in (portable, workload.runtime)}.items():
        if file != WEIGHTS:
            engine = workload.float_engine(trained, plan, runtime)
            _check_export(TorchEngine(model), engine, images, plan, folder / file)
            evaluator.quantize(engine, plan, evaluator.budget.repair_images).save(
                folder / file, {CARD: to_json(card)}
            )
    return model


def _check_export(loaded: Engine, exported: Engine, images: Tensor, plan: Plan, path: Path) -> None:
    expected = loaded(images).cpu()
    errors = (exported(images) - expected).abs().reshape(len(images), -1).amax(dim=1)
    # A rounding error can tip a near tie between two merges on the odd image.
    if not (errors.median() if plan.merge else errors.max()) <= EXPORT_TOLERANCE * expected.abs().max():
        raise VitpruneError(f"{path} would not compute what {WEIGHTS} does. Use that file instead.")


def _test(
    dense: Engine, pruned: Engine, plan: Plan, workload: Workload, progress: Progress
) -> tuple[list[Score], Estimate, Changes | None]:
    """Both models' scores, the points lost, and the images that changed most."""
    images, resized, everything = workload.test, workload.test.at(plan.image_size), range(len(workload.test))
    step = BACKBONE_TEST_PART if workload.is_backbone else len(everything)
    # An int8 linear layer takes its range from the whole batch, so the batch is the deployment's.
    batch = {"batch_size": workload.deployment.batch_size} if plan.is_quantized else {}
    task = workload.task
    parts, bars = [], SILENT if workload.is_backbone else progress
    for start in progress.track("Testing both models", everything[::step]):
        part = everything[start : start + step]
        dense_outputs, labels = run_over(dense, Subset(images, part), "cpu", bars, "Testing the dense model")
        outputs = task.canonical(
            run_over(pruned, Subset(resized, part), "cpu", bars, "Testing the pruned model", **batch)[0]
        )
        reference = Reference(task.canonical(dense_outputs), labels, task=task)
        parts.append([reference.score(each) for each in (reference.dense_logits, outputs)])
    scores = [Score.joined(each) for each in zip(*parts, strict=True)]
    changes = None
    if (
        isinstance(workload.card, ModelCard)
        and isinstance(images, ImageSet)
        and isinstance(resized, ImageSet)
    ):
        is_classifier = workload.card.task == "classify"
        changes = find_changes(
            Tested(dense, images, scores[0]),
            Tested(pruned, resized, scores[1]),
            reference.answers.tolist() if is_classifier else [],
            workload.card.labels if is_classifier else (),
        )
    if not workload.metric:
        return scores, drop_interval(scores[0].correct, scores[1].correct), changes
    reference = replace(reference, metric=workload.metric)
    return (
        [reference.score(each) for each in (reference.dense_logits, outputs)],
        reference.metric_drop(outputs),
        changes,
    )


def _figures(model: nn.Module, card: Card, engine: Engine, score: Score, times_ms: Floats) -> ModelFigures:
    median_ms, p95_ms = np.percentile(times_ms, [50, 95]).tolist()
    params, macs = count_parameters(model), count_macs(model, card.input_shape)
    return ModelFigures(score.accuracy, score.agreement, median_ms, p95_ms, params, macs, engine.size_bytes)


def _meets_target(result: Result) -> bool:
    target, plan, dense, pruned = result.target, result.plan, result.dense, result.pruned
    assert plan and dense and pruned and result.speedup and result.drop_points
    # This machine's speed has no say in the verdict on another device.
    speedup = result.on_target.predicted_speedup if result.on_target else result.speedup.low
    return (
        (target.speedup is None or speedup >= target.speedup)
        and (target.max_drop is None or result.drop_points.measured <= target.max_drop)
        and target.budget in (None, len(plan.attention) + len(plan.gelu))
        and (target.max_size_mb is None or pruned.size_bytes <= target.max_size_mb * BYTES_PER_MB)
        and (target.fewer_params is None or 100 * (1 - pruned.params / dense.params) >= target.fewer_params)
    )
