"""The sections on the delivered model: the verdict, the predictions beside it, and how to load it."""

from collections.abc import Callable, Iterator

from vitprune.core.card import CARD, ONNX, OPENVINO, WEIGHTS, ModuleCard
from vitprune.core.result import Estimate, ModelFigures
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.outputs import wording
from vitprune.outputs.report.markup import Basis, Content, Html, Section, based, number, remark, table, tag
from vitprune.outputs.report.run import RunRecord

METRIC_REMARKS = {
    "agreement": "The images have no labels. Agreement is how often a model picks the dense model's class.",
    "similarity": "Similarity is the mean cosine between the model's embeddings and the dense model's.",
}


def verdict(run: RunRecord) -> Section:
    result = run.result
    if result.target_met is None:
        title, words = "Profiled only", "The run stopped after the profile, so it has no plan and no model."
    elif result.target == Target() and result.target_met:
        title, words = "Plan applied", "The run had no target."
    else:
        title, words = f"Target {wording.verdict(result).lower()}", f"The target: {result.target}."
        if not result.verified_file:
            title, words = f"{title} in prediction", f"{words} The run stopped before it made a model."
    if result.verified_file and result.images:
        words += (
            f" {result.verified_file} was reloaded, timed beside the dense model, "
            f"and scored on {result.images.test:,} test images."
        )
    body = [
        tag("p", tag("strong", opening)) if (opening := wording.headline(result)) else None,
        tag("p", words),
        *(tag("p", line, class_="worse") for line in (*wording.missed_limits(result), *result.warnings)),
        *([tag("p", "Try next:"), tag("pre", result.next_command)] if result.next_command else []),
        tag("p", kind) if (kind := wording.delivered(result)) else None,
        tag("div", *_tiles(run), class_="tiles"),
        tag("p", worst) if (worst := wording.worst_class(result)) else None,
        _model_table(run),
        remark(METRIC_REMARKS[result.metric]) if result.metric in METRIC_REMARKS else None,
        remark(f"Speeds hold for this deployment alone: {result.deployment}."),
        remark(f"The target is another machine, {there.machine}. Verify the speed there with vitprune eval.")
        if (there := result.on_target)
        else None,
        *(tag("p", note, class_="note") for note in dict.fromkeys(result.notes)),
    ]
    return Section("verdict", title, body)


def _tiles(run: RunRecord) -> Iterator[Html]:
    def tile(name: str, basis: Basis, figure: str, detail: str) -> Html:
        return tag("div", based(name, basis), tag("strong", figure), tag("small", detail))

    result = run.result
    if there := result.on_target:
        yield tile("On the target", "predicted", number(there.predicted_speedup, "x"), str(there.deployment))
    if result.speedup and result.drop_points and result.dense and result.pruned:
        drop, speedups = result.drop_points, list(wording.speedups(result).items())
        # Two tiles are enough: the target's speed-up, and the next.
        for name, speedup in speedups[:2]:
            yield tile(
                "Speed-up",
                "measured",
                number(speedup.measured, "x"),
                f"over {name}; 95% interval {_interval(speedup)}",
            )
        detail = f"of {run.metric}; 95% interval {_interval(drop)}. Below 0 is a gain"
        yield tile("Points lost", "measured", number(drop.measured), detail)
        dense_mb, pruned_mb = (_megabytes(model) for model in (result.dense, result.pruned))
        yield tile("Size", "measured", pruned_mb, f"from {dense_mb}")
    elif winner := next((each for each in result.searchers if each.name == result.found_by), None):
        yield tile("Speed-up", "predicted", number(winner.speedup, "x"), "from the profile's latency table")
        accuracy = wording.accuracy(result, winner.predicted_accuracy, result.predicted_dense_accuracy, 1)
        yield tile(run.metric_heading, "predicted", accuracy, "after a quick repair")


def baselines(run: RunRecord) -> Section | None:
    result = run.result
    if not result.baselines:
        return None
    rows = [
        (
            tag("strong" if each.name == result.best_baseline else "span", wording.conversion_name(each)),
            number(each.latency_ms, " ms", 1 if each.latency_ms > 1 else 3),
            number(each.speedup, "x"),
            number(result.baselines[0].accuracy - each.accuracy),
        )
        for each in result.baselines
    ]
    best = next(each for each in result.baselines if each.name == result.best_baseline)
    words = (
        f"The same model after each conversion that needs no search, scored on {best.images:,} validation "
        "images. The best is the fastest that keeps the limit on the points lost, on "
        f"{wording.validation_images(result)}: {wording.conversion_name(best)}."
    )
    if best.test_accuracy is not None and not result.may_be_seen:
        words += f" On the test images, its measured {run.metric} is {best.test_accuracy:.2f}%."
    headers: list[Content] = [
        "",
        *(based(name, "measured") for name in ("Latency", "Speed-up", "Points lost")),
    ]
    return Section("baselines", "What you get for free", [remark(words), table(headers, rows)])


def steps(run: RunRecord) -> Section | None:
    if not run.result.steps:
        return None
    shown = table([each.capitalize() for each in wording.STEP_HEADERS], wording.step_rows(run.result))
    return Section("steps", "Steps", [remark(f"{wording.steps_title(run.result)}."), shown])


def _model_table(run: RunRecord) -> Html | None:
    dense, pruned = run.result.dense, run.result.pruned
    if not (dense and pruned):
        return None
    rows: dict[str, Callable[[ModelFigures], str]] = {
        run.metric_heading: lambda model: wording.accuracy(run.result, model.accuracy, dense.accuracy),
        "Median latency of a batch": lambda model: number(model.latency_ms, " ms"),
        "95th percentile": lambda model: number(model.latency_p95_ms, " ms"),
        "Parameters": lambda model: _count(model.params),
        "MACs of an image": lambda model: _count(model.macs),
    }
    if dense.latency_p95_ms is None and pruned.latency_p95_ms is None:
        del rows["95th percentile"]
    if run.result.metric == "top1":
        rows["Agreement with the dense model"] = lambda model: number(model.agreement, "%")
    return table(
        (
            "",
            based("Dense", "measured"),
            based(run.model_name, "measured"),
        ),
        ((name, show(dense), show(pruned)) for name, show in rows.items()),
    )


def predicted_against_measured(run: RunRecord) -> Section | None:
    result, body = run.result, []
    estimates = (("Speed-up", result.speedup, "x"), ("Points lost", result.drop_points, ""))
    if rows := [
        (name, number(each.predicted, unit), number(each.measured, unit), _interval(each))
        for name, each, unit in estimates
        if each and each.predicted is not None
    ]:
        headers = ("", based("Search", "predicted"), based("Test", "measured"), "95% interval")
        body += [
            table(headers, rows),
            remark("The loss is predicted before finetuning, and so tends to err high."),
        ]
    if fit := result.predictor:
        body.append(
            remark(
                f"Measured on {fit.samples} held-out plans, the predictor is {fit.held_out_error_points:.2f} "
                f"points off their smoothed {run.metric} (MAP alone: {fit.map_error_points:.2f}), "
                f"and {fit.raw_error_points:.2f} off the unsmoothed."
            )
        )
    if run.profile and (error := run.profile.latency.check_error_percent) is not None:
        body.append(remark(f"Measured on unseen plans, the latency table's median error is {error:.1f}%."))
    return Section("predictions", "Predicted against measured", body) if body else None


def recovery(run: RunRecord) -> Section | None:
    if not (steps := run.result.recovery):
        return None
    rows = {
        "Dense": steps.dense,
        "Cut": steps.cut,
        "Repaired": steps.repaired,
        f"Finetuned for {steps.epochs:.1f} epochs": steps.finetuned if steps.epochs else None,
    }
    shown = table(
        ("Step", based(run.metric_heading, "measured")),
        (
            (step, wording.accuracy(run.result, value, steps.dense, 1))
            for step, value in rows.items()
            if value is not None
        ),
    )
    words = f"On {wording.validation_images(run.result)}, which chose the model."
    return Section("recovery", "Recovery", [remark(words), shown])


def loading(run: RunRecord) -> Section | None:
    if not run.card:
        return None
    card, folder, body = run.card, run.folder.as_posix(), []
    dense = f", dense={card.custom_class}(...)" if card.custom_class else ""
    if (run.folder / WEIGHTS).exists():
        body.append(tag("pre", f"import vitprune\n\nmodel = vitprune.load({folder!r}{dense})"))
    if run.result.verified_file == OPENVINO:
        body.append(tag("pre", wording.openvino_lines(f"{folder}/{OPENVINO}", run.result.deployment)))
    elif (run.folder / ONNX).exists():
        lines = (
            "import onnxruntime\n",
            f"session = onnxruntime.InferenceSession({f'{folder}/{ONNX}'!r})",
            "outputs = session.run(None, {'images': images})[0]",
        )
        body.append(tag("pre", "\n".join(lines)))
    batch = run.result.deployment.batch_size if run.result.verified_file == OPENVINO else "batch"
    shape = ", ".join(map(str, (batch, *card.input_shape)))
    is_own = isinstance(card, ModuleCard) or card.own_transform
    preprocessed = "by your own transform" if is_own else f"as {CARD} says"
    if card.plan.is_quantized:
        body.append(
            remark(f"The measured speed is that of {run.result.verified_file}. PyTorch's model is in float.")
        )
    body.append(remark(f"The model takes float32 images of shape ({shape}), preprocessed {preprocessed}."))
    return Section("load", "Load the model", body)


def _interval(estimate: Estimate) -> str:
    return f"{number(estimate.low)} to {number(estimate.high)}"


def _megabytes(model: ModelFigures) -> str:
    return number(model.size_bytes / BYTES_PER_MB, " MB", 1 if model.size_bytes > 10 * BYTES_PER_MB else 2)


def _count(count: int) -> str:
    scale, unit = next((each for each in ((1e9, " G"), (1e6, " M")) if count >= each[0]), (1e3, " k"))
    return number(count / scale, unit)
