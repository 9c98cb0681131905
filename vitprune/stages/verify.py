"""Verify: write the model, open it again, score it on the test split, and time it beside the dense model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Subset

from vitprune.artifacts.changes import Tested, find_changes
from vitprune.artifacts.model_files import read_model, write_weights
from vitprune.baselines.table import Baselines
from vitprune.core.card import CARD, WEIGHTS, Card, ModelCard
from vitprune.core.changes import Changes
from vitprune.core.errors import VitpruneError
from vitprune.core.intervals import drop_interval, speedup_interval
from vitprune.core.plan import Floats, Plan
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import Estimate, ImageCounts, ModelFigures, Result
from vitprune.core.storage import to_json
from vitprune.core.verdict import with_verdict
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.inputs.images import ImageSet
from vitprune.loading.data import with_checked_test
from vitprune.outputs.run_folder import CHANGES
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import Reference, Score
from vitprune.pruning.sizes import count_macs, count_parameters
from vitprune.run import Run
from vitprune.runtimes.base import Engine, Runtime
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.onnx import OnnxRuntime
from vitprune.runtimes.timing import Repeats, time_until_steady, warmed
from vitprune.workload import Workload

VERDICT_MIN_ROUNDS, VERDICT_WINDOWS = 25, 5
# Relative to the greatest logit. Rounding errors stay far below this, and a wrong graph far above.
EXPORT_TOLERANCE = 1e-2
EXPORT_IMAGES = 5
# A backbone's outputs on all the test images would not fit in memory.
BACKBONE_TEST_PART = 64


def verify(
    result: Result, candidate: Candidate, evaluator: Evaluator, baselines: Baselines | None, run: Run
) -> Result:
    """`result`, with the measurements and the verdict filled in."""
    with run.stage("verify"):
        workload = with_checked_test(evaluator.workload, run.config, run.log)
        plan, folder = candidate.plan, run.open_folder()
        runtime = candidate.conversion[0] if candidate.conversion else evaluator.runtime
        card = workload.card.converted(plan) if candidate.conversion else workload.card.pruned(plan)
        model = write_model(folder, candidate, card, evaluator, runtime)
        dense = baselines.engine(baselines.in_float(runtime)) if baselines else evaluator.deployed_dense()
        pruned = runtime.open(folder, lambda: model)
        # Points are lost against the user's own model, and not against its 16-bit form.
        exact = TorchEngine(workload.dense) if runtime.deployment.dtype else dense
        (dense_score, score), drop_points, changes, reference = _test(exact, pruned, plan, workload, run.log)
        if changes:
            run.write(CHANGES, changes)
        engines = {"same": dense}
        if baselines:
            engines |= {"given": baselines.engine(baselines.given), "best": baselines.engine(baselines.best)}
        pruned_ms, others_ms = _time(pruned, plan, engines, result.target.relative_to or "same", evaluator)
        speedups = {name: speedup_interval(times_ms, pruned_ms) for name, times_ms in others_ms.items()}
        counts = map(len, (workload.calibration, workload.selection, workload.test, workload.splits.skipped))
        result = replace(
            result,
            deployment=runtime.deployment,
            recovery=candidate.recovery,
            verified_file=runtime.file,
            dense=_figures(workload.dense, workload.card, dense, dense_score, others_ms["same"]),
            pruned=_figures(model, card, pruned, score, pruned_ms),
            speedup=speedups["same"],
            speedup_over_given=speedups.get("given"),
            speedup_over_best=speedups.get("best"),
            drop_points=drop_points,
            images=ImageCounts(*counts),
            scored_images=len(evaluator.teacher.selection.labels),
            inputs_digest=workload.inputs_digest,
        )
        if baselines:
            result = _with_baselines(result, baselines, reference, workload, run.log)
    return with_verdict(result, run.config)


def write_model(
    folder: Path, candidate: Candidate, card: Card, evaluator: Evaluator, runtime: Runtime | None = None
) -> nn.Module:
    """Writes the weights, `model.onnx` and any runtime's own file. Returns the model as it loads again."""
    workload, plan, metadata = evaluator.workload, card.plan, {CARD: to_json(card)}
    write_weights(folder, candidate.model, card)
    model = read_model(folder, workload.dense).to(workload.pruner.device)
    images = workload.selection.at(plan.image_size).batch(EXPORT_IMAGES)
    portable = OnnxRuntime(replace(workload.deployment, device="cpu", runtime="onnx", dtype=None))
    for file, writer in {each.file: each for each in (portable, runtime or portable)}.items():
        if file == WEIGHTS:
            continue
        if candidate.conversion and writer is runtime:
            engine = candidate.conversion[1]
        else:
            engine = workload.float_engine(candidate.model, plan, writer)
            # The error of 16 bits shows in the test.
            if not writer.deployment.dtype:
                _check_export(TorchEngine(model), engine, images, plan, folder / file)
            engine = evaluator.quantize(engine, plan, evaluator.budget.repair_images)
        engine.save(folder / file, metadata)
    return model


def _time(
    pruned: Engine, plan: Plan, others: dict[str, Engine], reference: str, evaluator: Evaluator
) -> tuple[Floats, dict[str, Floats]]:
    """The milliseconds of all in the same rounds, until the speed-up over `reference` is steady."""
    engines = list(dict.fromkeys([others[reference], pruned, *others.values()]))
    timers = [evaluator.timer(each, plan.image_size if each is pruned else None) for each in engines]
    repeats, windows = Repeats(evaluator.budget.timing_seconds, VERDICT_MIN_ROUNDS), VERDICT_WINDOWS
    if len(others) > 1:
        timers, repeats, windows = list(map(warmed, timers)), replace(repeats, seconds=repeats.seconds / 2), 2
    times_ms = dict(
        zip(engines, time_until_steady(timers, repeats, windows, evaluator.progress).T, strict=True)
    )
    return times_ms[pruned], {name: times_ms[engine] for name, engine in others.items()}


def _with_baselines(
    result: Result, baselines: Baselines, reference: Reference, workload: Workload, progress: Progress
) -> Result:
    best, accuracy = baselines.best.conversion, None
    if result.found_by == best.name and result.pruned:
        accuracy = result.pruned.accuracy
    elif not workload.is_backbone:
        engine, batch = baselines.engine(baselines.best), workload.scoring_batch(best.is_int8)
        outputs = run_over(engine, workload.test, "cpu", progress, "Testing the best baseline", batch)[0]
        accuracy = reference.score(workload.task.canonical(outputs)).accuracy
    figures = (
        replace(each, test_accuracy=accuracy) if each.name == best.name else each
        for each in baselines.figures()
    )
    return replace(result, baselines=tuple(figures), best_baseline=best.name)


def _check_export(loaded: Engine, exported: Engine, images: Tensor, plan: Plan, path: Path) -> None:
    expected = loaded(images).cpu()
    errors = (exported(images) - expected).abs().reshape(len(images), -1).amax(dim=1)
    # A rounding error can tip a near tie between two merges on the odd image.
    if not (errors.median() if plan.merge else errors.max()) <= EXPORT_TOLERANCE * expected.abs().max():
        raise VitpruneError(f"{path} would not compute what {WEIGHTS} does. Use that file instead.")


def _test(
    dense: Engine, pruned: Engine, plan: Plan, workload: Workload, progress: Progress
) -> tuple[list[Score], Estimate, Changes | None, Reference]:
    """Both models' scores, the points lost, the images that changed most, and the dense outputs."""
    images, resized, everything = workload.test, workload.test.at(plan.image_size), range(len(workload.test))
    step = BACKBONE_TEST_PART if workload.is_backbone else len(everything)
    dense_batch, batch = workload.scoring_batch(False), workload.scoring_batch(plan.is_quantized)
    task = workload.task
    parts, bars = [], SILENT if workload.is_backbone else progress
    for start in progress.track("Testing both models", everything[::step]):
        part = everything[start : start + step]
        dense_outputs, labels = run_over(
            dense, Subset(images, part), "cpu", bars, "Testing the dense model", dense_batch
        )
        outputs = task.canonical(
            run_over(pruned, Subset(resized, part), "cpu", bars, "Testing the delivered model", batch)[0]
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
        return scores, drop_interval(scores[0].correct, scores[1].correct), changes, reference
    reference = replace(reference, metric=workload.metric)
    return (
        [reference.score(each) for each in (reference.dense_logits, outputs)],
        reference.metric_drop(outputs),
        changes,
        reference,
    )


def _figures(model: nn.Module, card: Card, engine: Engine, score: Score, times_ms: Floats) -> ModelFigures:
    median_ms, p95_ms = np.percentile(times_ms, [50, 95]).tolist()
    params, macs = count_parameters(model), count_macs(model, card.input_shape)
    return ModelFigures(score.accuracy, score.agreement, median_ms, p95_ms, params, macs, engine.size_bytes)
