"""Progress bars on standard error, and the closing tables."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table
from tqdm import tqdm

from vitprune.core.progress import Progress
from vitprune.core.result import Estimate, ModelFigures, Result
from vitprune.core.target import BYTES_PER_MB

BAR_FORMAT = "{desc:<28} {percentage:3.0f}%|{bar:24}| {elapsed} spent, {remaining} left"
# A bar appears only for a job that takes this long. In a log file, it is redrawn seldom.
BAR_DELAY_SECONDS = 1.0
REDRAW_SECONDS, LOGGED_REDRAW_SECONDS = 0.2, 15.0
LOGGED_WIDTH = 140
SHOWN_SPEEDUPS = (1.2, 1.4, 1.6, 2.0)


class TerminalProgress(Progress):
    def __init__(self, always_live: bool = False) -> None:
        self._live = always_live or sys.stderr.isatty()

    def note(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr)

    @contextmanager
    def task(self, title: str, total: int) -> Iterator[Callable[[int], object]]:
        redraw = REDRAW_SECONDS if self._live else LOGGED_REDRAW_SECONDS
        with tqdm(
            desc=title, total=total, bar_format=BAR_FORMAT, delay=BAR_DELAY_SECONDS, mininterval=redraw
        ) as bar:
            yield lambda steps: bar.update(min(steps, total - bar.n))


def print_result(result: Result) -> None:
    console = Console(width=None if sys.stdout.isatty() else LOGGED_WIDTH, markup=False, highlight=False)
    if result.searchers:
        console.print(_searcher_table(result))
    if result.dense and result.pruned:
        console.print(_model_table(result, result.dense, result.pruned))
    for line in _closing_lines(result):
        console.print(line, soft_wrap=True)


def _searcher_table(result: Result) -> Table:
    headers = ("searcher", "plan", "predicted\naccuracy", "measured\naccuracy")
    rows = [
        (
            searcher.name,
            str(searcher.plan),
            _number(searcher.predicted_accuracy, "%"),
            _number(searcher.selection_accuracy, "%"),
            _number(searcher.speedup, "x"),
            _number(searcher.measured_speedup, "x"),
            str(searcher.evaluations),
            f"{searcher.seconds:.0f}",
        )
        for searcher in result.searchers
    ]
    title = "Searchers (predicted: after a quick repair; measured: after the full one, on selection images)"
    return _table(
        title, (*headers, "predicted\nspeed-up", "measured\nspeed-up", "plans\ntried", "seconds"), rows, 2
    )


def _model_table(result: Result, dense: ModelFigures, pruned: ModelFigures) -> Table:
    rows = [
        (
            name,
            _number(model.accuracy, "%"),
            _number(model.agreement, "%"),
            _scaled(model.latency_ms, " ms"),
            _scaled(model.params, " M", 1e6),
            _scaled(model.macs, " G", 1e9),
            _scaled(model.size_bytes, " MB", BYTES_PER_MB),
        )
        for name, model in (("dense", dense), ("pruned", pruned))
    ]
    title = f"Measured on the test images ({result.deployment})"
    metric = "accuracy" if result.metric in ("top1", "agreement") else result.metric
    return _table(title, ("model", metric, "agreement", "latency", "parameters", "MACs", "size"), rows, 1)


def _closing_lines(result: Result) -> Iterator[str]:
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
        yield f"Plan: {result.plan}" + (f" (found by {result.found_by})" if result.searchers else "")
    if recovery := result.recovery:
        cut = "" if recovery.cut is None else f"cut {recovery.cut:.1f}%, "
        yield (
            f"Measured on the selection images: dense {recovery.dense:.1f}%, {cut}"
            f"repaired {recovery.repaired:.1f}%, finetuned {recovery.finetuned:.1f}%"
        )
    if result.lever_shares:
        shares = asdict(result.lever_shares).items()
        listed = ", ".join(f"{lever.replace('_', ' ')} {share:.0%}" for lever, share in shares if share)
        yield f"Predicted shares of the time saved (below 0 costs time): {listed or 'none'}"
    if result.speedup and result.drop_points:
        where = " on this machine, which is not the target" if result.on_target else ""
        yield f"Speed-up{where}: {_estimate(result.speedup, 'x')} (the median ratio within rounds)"
        yield f"Points lost ({result.metric}; below 0 is a gain): {_estimate(result.drop_points, '')}"
    if there := result.on_target:
        yield (
            f"Speed-up on the target, {there.machine} ({there.deployment}): "
            f"{there.predicted_speedup:.2f}x predicted from its latency table"
        )
    if result.target_met is not None:
        basis = " (speed predicted; verify it on the target with vitprune eval)" if result.on_target else ""
        basis = basis if result.verified_file else " (predicted; no model was made)"
        yield f"Target {'met' if result.target_met else 'MISSED'}{basis}: {result.target}"
    yield f"Run folder: {result.folder}"


def _front_line(result: Result) -> str:
    firsts = (
        next((point for point in result.front if point.speedup >= each), None) for each in SHOWN_SPEEDUPS
    )
    points = dict.fromkeys(filter(None, firsts)) or result.front[-1:]
    listed = ", ".join(f"{point.predicted_accuracy:.1f}% at {point.speedup:.2f}x" for point in points)
    return f"Predicted front of {result.searchers[0].name}: {listed} (all in result.json)"


def _estimate(estimate: Estimate, unit: str) -> str:
    return f"{estimate.measured:.2f}{unit} measured, 95% interval {estimate.low:.2f} to {estimate.high:.2f}"


def _number(value: float | None, unit: str, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}{unit}"


def _scaled(value: float, unit: str, scale: float = 1) -> str:
    """Two decimals, or as many as show two digits of a small model's figure."""
    return _number(value / scale, unit, max(2, 1 - math.floor(math.log10(value / scale or 1))))


def _table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> Table:
    table = Table(
        title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table
