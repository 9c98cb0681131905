"""Verify: write the model, open it again, score it on the test split, and time it beside the dense model."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from vitprune.core.card import CARD, FALLBACK, ONNX, OPENVINO, WEIGHTS, Card, ModelCard
from vitprune.core.errors import VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.result import ImageCounts, ModelFigures, Result
from vitprune.core.storage import to_json
from vitprune.core.verdict import with_verdict
from vitprune.data.images import ImageSet
from vitprune.evaluator.baselines import Baselines
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.evaluator.fallback import PairTimer
from vitprune.evaluator.holdout_check import mismatch
from vitprune.evaluator.script_check import check_script
from vitprune.evaluator.testing import Model, compare
from vitprune.loading.data import with_checked_test
from vitprune.pruning.metrics import Score
from vitprune.pruning.sizes import count_macs, count_parameters
from vitprune.run import Run
from vitprune.runtimes.base import Engine, Runtime
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.onnx import OnnxRuntime
from vitprune.runtimes.timing import Repeats, Timing, time_side_by_side
from vitprune.store.integrity import hash_files
from vitprune.store.model_files import read_model, write_weights
from vitprune.store.run_folder import CHANGES
from vitprune.store.script import has_script
from vitprune.workload import Workload

VERDICT_MIN_ROUNDS, VERDICT_WINDOWS = 11, 5
DELIVERED = "delivered"
# Relative to the greatest logit. Rounding errors stay far below this, and a wrong graph far above.
EXPORT_TOLERANCE = 1e-2
EXPORT_IMAGES = 5


def verify(
    result: Result,
    candidate: Candidate,
    evaluator: Evaluator,
    baselines: Baselines | None,
    run: Run,
    intact: Collection[str] = (),
) -> Result:
    """`result`, with the measurements and the verdict filled in. The files in `intact` stay as they are."""
    with run.stage("verify"):
        workload, copies = with_checked_test(evaluator.workload, run.config, run.log)
        plan, folder = candidate.plan, run.open_folder()
        runtime = candidate.conversion[0] if candidate.conversion else evaluator.runtime
        original, fallback, card = workload.original, candidate.fallback, card_of(candidate, workload)
        model = write_model(folder, candidate, evaluator, runtime, intact)
        # From here on, Ctrl-C has nothing better to save than these files.
        run.best_model = run.best_plan = None
        pruned = runtime.open(folder, lambda: model)
        references = _references(baselines, evaluator, runtime)
        if candidate.conversion:
            # A delivered baseline is tested and timed once, as its file.
            built = candidate.conversion[1]
            if built is references["same"] and not runtime.deployment.dtype:
                # The file then stands for the dense model too, so the test could not show it to be wrong.
                images = workload.selection.batch(EXPORT_IMAGES)
                _check_export(built, pruned, images, plan, folder / runtime.file)
            references = {name: pruned if each is built else each for name, each in references.items()}
        if has_script(card) and isinstance(workload.test, ImageSet):
            served = folder / (OPENVINO if runtime.file == OPENVINO else ONNX)
            check_script(served, runtime.deployment, pruned, workload.test.at(plan.image_size))
        # Points are lost against the user's own model, and not against its 16-bit form.
        dense, best = references["same"], None
        exact = TorchEngine(original.dense) if runtime.deployment.dtype else dense
        if baselines:
            batch_size = workload.scoring_batch(baselines.best.conversion.is_int8)
            best = Model(references["best"], "the best baseline", None, batch_size)
        tested = compare(
            Model(exact, "the dense model", None, workload.scoring_batch(False)),
            Model(pruned, "the delivered model", plan.image_size, workload.scoring_batch(plan.is_quantized)),
            best,
            workload,
            run.log,
        )
        if tested.changes:
            run.write(CHANGES, tested.changes)
        labels = card.labels if isinstance(card, ModelCard) else card.class_ids
        recalls, target = tested.recalls, result.target
        pair = None
        if fallback and baselines:
            # Each round passes over the images twice, so a slow model gets fewer of them.
            count = 1000 * evaluator.budget.timing_seconds / 3 / baselines.best.latency_ms
            small = candidate.engine or evaluator.engine(candidate.model, plan)
            pair = PairTimer(pruned, small, workload.test, fallback.threshold, count)
        timing, places = _time(pruned, plan, references, target.relative_to or "same", evaluator, pair)
        speedups = {name: timing.speedup(places[DELIVERED], over=place) for name, place in places.items()}
        calibration, selection, test = map(len, (workload.calibration, workload.selection, workload.test))
        unverified = None
        if not run.config.skip_accuracy_check:
            unverified = mismatch(workload, evaluator.teacher.selection, tested.dense_marks)
        result = replace(
            result,
            deployment=runtime.deployment,
            recovery=candidate.recovery,
            student=card.student,
            verified_file=runtime.file,
            dense=_figures(original.dense, original.card, dense, tested.dense, timing, places, "same"),
            pruned=_figures(model, card, pruned, tested.pruned, timing, places, DELIVERED),
            speedup=speedups["same"],
            speedup_over_given=speedups.get("given"),
            speedup_over_best=speedups.get("best"),
            drop_points=tested.drop_points,
            worst_class=recalls.worst(labels) if recalls else None,
            images_needed=tested.images_needed(target.max_drop),
            files=hash_files(folder, result.steps),
            images=ImageCounts(calibration, selection, test, len(workload.splits.skipped), copies),
            unverified=unverified,
            scored_images=len(evaluator.teacher.selection.labels),
            inputs_digest=workload.inputs_digest,
            test_digest=workload.test.names_digest if isinstance(workload.test, ImageSet) else None,
        )
        if pair:
            latencies_ms = (
                timing.latency_ms(places[name], places[DELIVERED]) for name in (DELIVERED, "best")
            )
            result = replace(result, fallback=pair.figures(*latencies_ms))
        if baselines:
            result = _with_baselines(result, baselines, tested.baseline_accuracy, timing, places)
    warnings = recalls.warnings(labels, tested.dense.has_labels, target.max_class_drop) if recalls else ()
    return with_verdict(result, run.config, warnings)


def card_of(candidate: Candidate, workload: Workload) -> Card:
    """Returns the card of a model as it is delivered."""
    if candidate.conversion:
        return workload.original.card.converted(candidate.plan)
    card = workload.card.pruned(candidate.plan)
    if candidate.fallback and isinstance(card, ModelCard):
        return replace(card, fallback_threshold=candidate.fallback.threshold)
    return card


def write_model(
    folder: Path,
    candidate: Candidate,
    evaluator: Evaluator,
    runtime: Runtime | None = None,
    intact: Collection[str] = (),
) -> nn.Module:
    """Writes the weights, `model.onnx` and any runtime's own file. Returns the model as it loads again."""
    workload, fallback = evaluator.workload, candidate.fallback
    card = card_of(candidate, workload)
    if WEIGHTS not in intact:
        if fallback:
            (folder / FALLBACK).mkdir(exist_ok=True)
            write_weights(folder / FALLBACK, fallback.large.model, card_of(fallback.large, workload))
        write_weights(folder, candidate.model, card)
    model = read_model(folder, workload.original.dense).to(workload.pruner.device)
    images = workload.selection.at(card.plan.image_size).batch(EXPORT_IMAGES)
    portable = OnnxRuntime(replace(workload.deployment, device="cpu", runtime="onnx", dtype=None))

    def engine_of(own: Candidate, writer: Runtime, loaded: nn.Module) -> Engine:
        if own.conversion and writer is runtime:
            return own.conversion[1]
        engine = (workload.original if own.conversion else workload).float_engine(own.model, own.plan, writer)
        # The error of 16 bits shows in the test.
        if not writer.deployment.dtype:
            _check_export(TorchEngine(loaded), engine, images, own.plan, folder / writer.file)
        built = own.engine if writer is runtime else None
        return built or evaluator.quantize(engine, own.plan, evaluator.budget.repair_images)

    for file, writer in {each.file: each for each in (portable, runtime or portable)}.items():
        if file == WEIGHTS or file in intact:
            continue
        engine = engine_of(candidate, writer, model)
        if fallback:
            large = engine_of(fallback.large, writer, fallback.large.model)
            engine = engine.with_fallback(large, fallback.threshold, large(images[:1]).numel())
        engine.save(folder / file, {CARD: to_json(card)})
    return model


def _time(
    pruned: Engine,
    plan: Plan,
    references: dict[str, Engine],
    asked: str,
    evaluator: Evaluator,
    pair: PairTimer | None,
) -> tuple[Timing, dict[str, int]]:
    """Times the delivered model together with all that it is shown beside, and returns each one's place.

    The reference that the target names and the best baseline go on until the speed-up is steady.
    """
    in_focus = list(dict.fromkeys([references[asked], pruned, references.get("best", pruned)]))
    engines = list(dict.fromkeys([*in_focus, *references.values()]))
    timing = time_side_by_side(
        [
            (pair or evaluator.timer(each, plan.image_size)) if each is pruned else evaluator.timer(each)
            for each in engines
        ],
        Repeats(evaluator.budget.timing_seconds, VERDICT_MIN_ROUNDS),
        evaluator.progress,
        "Timing side by side",
        windows=VERDICT_WINDOWS if len(in_focus) > 1 else 1,
        focus=range(len(in_focus)),
    )
    timing = pair.per_image(timing, engines.index(pruned)) if pair else timing
    return timing, {name: engines.index(each) for name, each in (references | {DELIVERED: pruned}).items()}


def _references(baselines: Baselines | None, evaluator: Evaluator, runtime: Runtime) -> dict[str, Engine]:
    """Returns the engines that the delivered model is shown beside, by `--relative-to` and by their names."""
    if not baselines:
        return {"same": evaluator.deployed_dense()}
    rows = {"same": baselines.in_float(runtime), "best": baselines.best}
    if not baselines.table:
        rows |= {"given": baselines.given} | {row.conversion.name: row for row in baselines.rows}
    return {name: baselines.engine(row) for name, row in rows.items()}


def _with_baselines(
    result: Result, baselines: Baselines, accuracy: float | None, timing: Timing, places: dict[str, int]
) -> Result:
    """Adds the baselines, with the best one's test `accuracy` and the latencies of the verdict's timing."""
    best = baselines.best.conversion.name
    latencies_ms = {
        name: timing.latency_ms(place, beside=places[DELIVERED]) for name, place in places.items()
    }
    figures = [
        replace(each, test_accuracy=accuracy if each.name == best else None) for each in baselines.figures()
    ]
    if not baselines.table:
        figures = [
            replace(
                each,
                latency_ms=latencies_ms[each.name],
                speedup=latencies_ms["given"] / latencies_ms[each.name],
            )
            for each in figures
        ]
    return replace(result, baselines=tuple(figures), best_baseline=best)


def _check_export(loaded: Engine, exported: Engine, images: Tensor, plan: Plan, path: Path) -> None:
    expected = loaded(images).cpu()
    errors = (exported(images).cpu() - expected).abs().reshape(len(images), -1).amax(dim=1)
    # A rounding error can change which tokens merge on a few images.
    if not (errors.median() if plan.merge else errors.max()) <= EXPORT_TOLERANCE * expected.abs().max():
        advice = "" if path.name == WEIGHTS else f" Use {WEIGHTS} instead."
        raise VitpruneError(f"{path} would not compute what the model does.{advice}")


def _figures(
    model: nn.Module,
    card: Card,
    engine: Engine,
    score: Score,
    timing: Timing,
    places: dict[str, int],
    name: str,
) -> ModelFigures:
    median_ms = timing.latency_ms(places[name], beside=places[DELIVERED])
    p95_ms = timing.percentile_ms(places[name], 95)
    params, macs = count_parameters(model), count_macs(model, card.input_shape)
    return ModelFigures(score.accuracy, score.agreement, median_ms, p95_ms, params, macs, engine.size_bytes)
