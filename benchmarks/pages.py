"""The tables of the README and of docs/benchmarks.md, and the README's plot, from the result files."""

import argparse
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import compress, islice
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import beyond_int8, frontier_record, joint_record, policy, workloads
from benchmarks.beyond_int8 import Record
from benchmarks.workloads import RESULTS, ROOT
from vitprune.core.errors import InputError
from vitprune.core.leaderboard import Leaderboard
from vitprune.core.result import Estimate, Result
from vitprune.core.storage import read_json
from vitprune.predictor.pareto import non_dominated
from vitprune.report.summary import verdict_lines

PAGES, PLOT = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md"), RESULTS / "beyond-int8.png"
TABLE = re.compile(r"(?<=<!-- table: )([\w.-]+) -->\n.*?(?=<!-- end -->)", re.DOTALL)
TICKS_MS = (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)
# The plot's marker for each kind of model.
MARKERS = {
    "best free conversion": "s",
    "smaller image or pruned": "o",
    "student": "^",
    "with a fallback": "P",
}
LEADERBOARD_EVALUATIONS = 12
# By the baseline's name after its runtime.
CONVERSIONS = {
    "": "The float model",
    "float32": "A float export",
    "bfloat16": "A bfloat16 export",
    "int8": "Plain int8",
    "int8-tuned": "Tuned int8",
}


def stored_runs() -> dict[str, Record]:
    """Returns the record of each case that has been measured."""
    paths = {name: beyond_int8.RESULTS / f"{name}.json" for name in beyond_int8.CASES}
    return {name: read_json(path, Record) for name, path in paths.items() if path.exists()}


def filled(page: Path) -> str:
    """The page's text, with each marked table as the result files give it."""
    text = page.read_text(encoding="utf-8")
    return TABLE.sub(lambda match: "\n".join([f"{match[1]} -->", *_table(match[1]), ""]), text)


def _table(name: str) -> Iterator[str]:
    """A table has the name of its result file, unless it is of the whole runs."""
    path = RESULTS / f"{name}.json"
    match name.partition("-")[0]:
        case "runs":
            return beyond_int8.table(stored_runs())
        case "headlines":
            return _headlines(stored_runs())
        case "verdict":
            result = stored_runs()[name.partition("-")[2]].result
            return iter(["```text", *islice(verdict_lines(result), 2), "```"])
        case "frontier":
            return frontier_record.table(read_json(path, frontier_record.Frontier))
        case "joint":
            comparison = read_json(path, joint_record.Comparison)
            return joint_record.table(comparison, comparison.rows[0].target)
        case "leaderboard":
            return _standings(read_json(path, Leaderboard))
        case "policy":
            record = read_json(path, policy.Record)
            held_out = tuple(each for each in record.rows if each.split == "held-out")
            return policy.table(replace(record, rows=held_out))
    raise InputError(f"A page has the table {name}, which benchmarks/pages.py does not know.")


def _headlines(runs: Mapping[str, Record]) -> Iterator[str]:
    yield from (
        "| Model | Asked for | Speed-up | Over | Top-1, before and after | Minutes |",
        "|---" * 6 + "|",
    )
    for name, record in runs.items():
        result, case = record.result, beyond_int8.CASES[name]
        speedup = result.speedup_over_best or result.speedup
        assert speedup and result.dense and result.pruned
        conversion = (result.best_baseline or "").partition("-")[2]
        over = CONVERSIONS.get(conversion, result.best_baseline)
        figures = (
            f"{result.dense.accuracy:.1f}%, {result.pruned.accuracy:.1f}% | {result.seconds.total / 60:.0f}"
        )
        asked = f"{result.target.speedup:g}x" if result.target.speedup else "The fastest"
        if (points := result.target.max_drop) is not None:
            asked += f" within {points:g} point{'s' * (points != 1)}"
        asked = ", ".join(filter(None, (asked, case.variant))) + ("" if result.target_met else ": **missed**")
        yield f"| {case.model} | {asked} | {speedup.measured:.2f}x | {over} | {figures} |"


def _standings(board: Leaderboard) -> Iterator[str]:
    count = LEADERBOARD_EVALUATIONS
    yield f"| Searcher | {' | '.join(f'`{each.table}`' for each in board.tables)} | Seconds |"
    yield "|---" * (len(board.tables) + 2) + "|"
    for own in zip(*(table.standings for table in board.tables), strict=True):
        cells = (_regret(each.regret_percent[count - 1], each.above_lead_percent[count - 1]) for each in own)
        seconds = sum(each.seconds for each in own) / len(own)
        yield f"| `{own[0].searcher}` | {' | '.join(cells)} | {seconds:.1f} |"


def _regret(mean: Estimate, above_lead: Estimate) -> str:
    mark = " ▲" if above_lead.low > 0 else " ▼" if above_lead.high < 0 else ""
    return f"{mean.measured:.2f} ± {mean.high - mean.measured:.2f}{mark}"


def plot(runs: Mapping[str, Record]) -> Figure:
    """Draws each workload's delivered models, with a curve through those that no other one beats."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes = figure.subplots()
    points: dict[str, list[tuple[float, float, str]]] = {}
    for name, record in runs.items():
        if record.result.best_baseline:
            own = points.setdefault(beyond_int8.CASES[name].model, [])
            own += _points(record.result, with_baseline=not own)
    for place, (model, own) in enumerate(points.items()):
        latencies_ms, accuracies, _ = map(np.array, zip(*own, strict=True))
        front = compress(own, non_dominated(accuracies, latencies_ms))
        # The curve always ends at the baseline, though a faster model may beat that by chance.
        curve = np.array(sorted(each[:2] for each in {*front, own[0]}))
        axes.plot(*curve.T, color=f"C{place}", label=model)
        for ms, top1, kind in own:
            axes.plot(ms, top1, MARKERS[kind], color=f"C{place}")
    for kind in dict.fromkeys(kind for own in points.values() for *_, kind in own):
        axes.plot([], [], MARKERS[kind], color="gray", label=kind)
    axes.set_xscale("log")
    limits = axes.get_xlim()
    axes.set_xticks(TICKS_MS, [str(each) for each in TICKS_MS])
    axes.set(xlim=limits, xlabel="measured latency (ms)", ylabel="measured top-1 (%)")
    axes.minorticks_off()
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _points(result: Result, with_baseline: bool) -> Iterator[tuple[float, float, str]]:
    """Yields the latency, the test accuracy and the kind of a run's best baseline and of its own model."""
    best = result.baseline(result.best_baseline)
    assert best and best.test_accuracy and result.pruned
    if with_baseline:
        yield best.latency_ms, best.test_accuracy, "best free conversion"
    if result.found_by != best.name:
        alone = "student" if result.student else "smaller image or pruned"
        kind = "with a fallback" if result.fallback else alone
        yield result.pruned.latency_ms, result.pruned.accuracy, kind


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
    plot(stored_runs()).savefig(PLOT, dpi=130)


if __name__ == "__main__":
    workloads.run(main)
