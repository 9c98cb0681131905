"""A run's result for the terminal: the verdict and the baselines first, and then the search."""

import io
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from vitprune.core.result import Estimate, Result
from vitprune.core.target import Target
from vitprune.core.text import printable
from vitprune.report import tables, wording

WIDTH = 100
SHOWN_SPEEDUPS = (1.2, 1.4, 1.6, 2.0)
STAGES = {"cut": "just after pruning", "repaired": "after repair"}
PLAIN_TEXT: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}


def print_result(result: Result) -> None:
    console = Console(width=None if sys.stdout.isatty() else WIDTH, **PLAIN_TEXT)
    shown = (make(result) for make in (tables.baselines, tables.models, tables.steps, tables.searchers))
    parts = (*verdict_lines(result), "", *map(_drawn, filter(None, shown)), *_search_lines(result))
    for part in (*parts, f"Run folder: {result.folder}"):
        console.print(printable(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))


def baselines_text(result: Result) -> str:
    """Returns the table of the free conversions, which is shown before the search begins."""
    console = Console(file=(text := io.StringIO()), width=WIDTH, **PLAIN_TEXT)
    if table := tables.baselines(result):
        console.print(_drawn(table))
    return text.getvalue()


def verdict_lines(result: Result) -> Iterator[str]:
    """Yields the lines that a run ends with, the headline first."""
    if result.target_met is not None:
        basis = (
            " (speed predicted; confirm it on the target with predict.py --benchmark)"
            if result.on_target
            else ""
        )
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
    yield from filter(None, (wording.overtaken_baseline(result), wording.delivered(result)))
    yield from wording.additions(result)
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
            f"{there.predicted_speedup:.2f}x over the dense float model, "
            f"at {there.predicted_latency_ms:.3g} ms, predicted from its latency table"
        )


def _search_lines(result: Result) -> Iterator[str]:
    if result.front:
        yield _front_line(result)
    if result.predictor:
        yield wording.predictor_fit(result.predictor)
    if result.comparison:
        yield result.comparison
    if result.plan is not None:
        finder = f" (found by {result.found_by})" * bool(result.searchers)
        yield f"Plan: {wording.plan_in_brief(result.plan)}{finder}"
    if recovery := result.recovery:
        listed = ", ".join(
            f"{STAGES.get(name, name)} {wording.accuracy(result, value, recovery.dense, 1)}"
            for name, value in asdict(recovery).items()
            if name != "epochs" and value is not None
        )
        unit = ", in points above the dense model" * result.may_be_seen
        yield f"Measured on {wording.validation_images(result)}{unit}: {listed}"
        if recovery.finetuned is None:
            yield "No finetuning followed."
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


def _drawn(shown: tables.Table) -> Table:
    table = Table(
        title=shown.title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for index, header in enumerate(shown.headers):
        is_figure = index and header != tables.PLAN
        table.add_column(header, justify="right" if is_figure else "left", overflow="fold")
    for row in shown.rows:
        table.add_row(*map(printable, row))
    return table
