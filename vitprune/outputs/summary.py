"""A run's result for the terminal: the verdict and the baselines first, and then the search."""

import io
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from vitprune.core.result import Estimate, ModelFigures, Result
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.core.text import printable
from vitprune.outputs import wording

WIDTH = 100
SHOWN_SPEEDUPS = (1.2, 1.4, 1.6, 2.0)
PLAIN_TEXT: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}


def print_result(result: Result) -> None:
    console = Console(width=None if sys.stdout.isatty() else WIDTH, **PLAIN_TEXT)
    parts: list[str | Table] = [*_verdict_lines(result), ""]
    if result.baselines:
        parts.append(_baseline_table(result))
    if result.dense and result.pruned:
        parts.append(_model_table(result, result.dense, result.pruned))
    if result.steps:
        parts.append(_table(wording.steps_title(result), wording.STEP_HEADERS, wording.step_rows(result)))
    if result.searchers:
        parts.append(_searcher_table(result))
    for part in (*parts, *_search_lines(result), f"Run folder: {result.folder}"):
        console.print(printable(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


def baselines_text(result: Result) -> str:
    console = Console(file=(text := io.StringIO()), width=WIDTH, **PLAIN_TEXT)
    console.print(_baseline_table(result))
    return text.getvalue()


def _verdict_lines(result: Result) -> Iterator[str]:
    if result.target_met is not None:
        basis = " (speed predicted; verify it on the target with vitprune eval)" if result.on_target else ""
        basis = basis if result.verified_file else " (predicted; no model was made)"
        if opening := wording.headline(result):
            yield opening
        yield (
            f"Target {wording.verdict(result)}{basis}: {result.target}"
            if result.target != Target() or not result.target_met
            else "No target was given."
        )
    yield from wording.missed_limits(result)
    yield from (f"Warning: {each}" for each in result.warnings)
    if result.next_command:
        yield f"Try next: {result.next_command}"
    if kind := wording.delivered(result):
        yield kind
    where = " on this machine, which is not the target," if result.on_target else ""
    for name, speedup in wording.speedups(result).items():
        yield f"Speed-up{where} over {name}: {_estimate(speedup, 'x')}"
    if result.drop_points:
        metric = wording.metric_name(result.metric)
        yield f"Points lost ({metric}; below 0 is a gain): {_estimate(result.drop_points, '')}"
    if result.may_be_seen:
        yield wording.MAY_BE_SEEN
    if worst := wording.worst_class(result):
        yield worst
    if there := result.on_target:
        yield (
            f"Speed-up on the target, {there.machine} ({there.deployment}): "
            f"{there.predicted_speedup:.2f}x predicted from its latency table"
        )


def _baseline_table(result: Result) -> Table:
    baselines, best, shows_accuracy = result.baselines, result.best_baseline, not result.may_be_seen
    rows = [
        (
            wording.conversion_name(each) + " (best)" * (each.name == best),
            _scaled(each.latency_ms, " ms"),
            _number(each.speedup, "x"),
            *[_number(each.accuracy, "%")] * shows_accuracy,
            f"{baselines[0].accuracy - each.accuracy:z.2f}",
        )
        for each in baselines
    ]
    title = f"What you get for free, measured on {baselines[0].images:,} validation images"
    metric = wording.metric_name(baselines[0].metric or result.metric)
    return _table(
        title, ("conversion", "latency", "speed-up", *[metric] * shows_accuracy, "points lost"), rows
    )


def _searcher_table(result: Result) -> Table:
    rows = [
        (
            searcher.name,
            wording.accuracy(result, searcher.predicted_accuracy, result.predicted_dense_accuracy),
            wording.accuracy(result, searcher.selection_accuracy, result.selection_accuracy),
            _number(searcher.speedup, "x"),
            _number(searcher.measured_speedup, "x"),
            str(searcher.evaluations),
            f"{searcher.seconds:.0f}",
            str(searcher.plan).replace(",", ", "),
        )
        for searcher in result.searchers
    ]
    headers = (
        "searcher",
        f"predicted\n{wording.accuracy_heading(result)}",
        f"measured\n{wording.accuracy_heading(result)}",
        "predicted\nspeed-up",
        "measured\nspeed-up",
    )
    images = wording.validation_images(result)
    title = f"Searchers, before finetuning: on {images}, and over the dense float model"
    table = _table(title, (*headers, "plans\ntried", "seconds", "plan"), rows)
    table.columns[-1].justify = "left"
    return table


def _model_table(result: Result, dense: ModelFigures, pruned: ModelFigures) -> Table:
    names = ("dense, same runtime", "delivered") if result.baselines else ("dense", "pruned")
    rows = [
        (
            name,
            wording.accuracy(result, model.accuracy, dense.accuracy),
            _number(model.agreement, "%"),
            _scaled(model.latency_ms, " ms"),
            _scaled(model.params, " M", 1e6),
            _scaled(model.macs, " G", 1e9),
            _scaled(model.size_bytes, " MB", BYTES_PER_MB),
        )
        for name, model in zip(names, (dense, pruned), strict=True)
    ]
    images = f"{result.images.test:,}" if result.images else "the"
    title = f"Measured on {images} test images ({result.deployment})"
    metric = "accuracy" if result.metric in ("top1", "agreement") else wording.metric_name(result.metric)
    return _table(
        title,
        (
            "model",
            wording.accuracy_heading(result, metric),
            "agreement",
            "latency",
            "parameters",
            "MACs",
            "size",
        ),
        rows,
    )


def _search_lines(result: Result) -> Iterator[str]:
    if result.front:
        yield _front_line(result)
    if fit := result.predictor:
        yield (
            f"The predictor is {fit.held_out_error_points:.2f} points off the smoothed accuracy of "
            f"{fit.samples} held-out samples (MAP alone: {fit.map_error_points:.2f}), "
            f"and {fit.raw_error_points:.2f} off their measured accuracy."
        )
    if result.comparison:
        yield result.comparison
    if result.plan is not None:
        yield f"Plan, of what is removed or changed: {result.plan}" + (
            f" (found by {result.found_by})" if result.searchers else ""
        )
    if recovery := result.recovery:
        listed = ", ".join(
            f"{name} {wording.accuracy(result, value, recovery.dense, 1)}"
            for name, value in asdict(recovery).items()
            if name != "epochs" and value is not None
        )
        unit = ", in points above the dense model" * result.may_be_seen
        yield f"Measured on {wording.validation_images(result)}{unit}: {listed}"
    if shares := wording.lever_shares(result):
        yield shares


def _front_line(result: Result) -> str:
    firsts = (
        next((point for point in result.front if point.speedup >= each), None) for each in SHOWN_SPEEDUPS
    )
    points = dict.fromkeys(filter(None, firsts)) or result.front[-1:]
    dense = result.predicted_dense_accuracy
    listed = ", ".join(
        f"{wording.accuracy(result, point.predicted_accuracy, dense, 1)} at {point.speedup:.2f}x"
        for point in points
    )
    return f"Predicted front of {result.searchers[0].name}: {listed} (all in result.json)"


def _estimate(estimate: Estimate, unit: str) -> str:
    return f"{estimate.measured:.2f}{unit} measured, 95% interval {estimate.low:.2f} to {estimate.high:.2f}"


def _number(value: float | None, unit: str, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}{unit}"


def _scaled(value: float, unit: str, scale: float = 1) -> str:
    """Two decimals, or as many as show two digits of a small model's figure."""
    return _number(value / scale, unit, max(2, 1 - math.floor(math.log10(value / scale or 1))))


def _table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(
        title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    return table
