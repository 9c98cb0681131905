"""The tables of the README and of docs/benchmarks.md, and the README's plot, from the result files."""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import (
    beyond_int8,
    engine,
    frontier_record,
    joint_record,
    policy,
    predictor,
    served,
    workloads,
)
from benchmarks.beyond_int8 import Record
from benchmarks.workloads import RESULTS, ROOT
from vitprune.core.errors import InputError
from vitprune.core.leaderboard import Leaderboard
from vitprune.core.result import Estimate, Result
from vitprune.core.storage import read_json

PAGES, PLOT = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md"), RESULTS / "beyond-int8.png"
TABLE = re.compile(r"(?<=<!-- table: )([\w.-]+) -->\n.*?(?=<!-- end -->)", re.DOTALL)
# The run whose baselines are shown.
SHOWN = "caltech-2.5x"
TICKS = (0.06, 0.125, 0.25, 0.5, 1, 2, 4, 8, 16)
# The runs that the README's plot has a panel for.
PLOTTED = ("steel-dinov2", "steel-resnet", SHOWN)
LEADERBOARD_EVALUATIONS = 12
# By the baseline's name after its runtime.
CONVERSIONS = {
    "": "The float model",
    "float32": "A float export",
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
        case "baselines":
            return _baselines(stored_runs()[SHOWN].result)
        case "served":
            return served.table(read_json(path, served.Record))
        case "engine":
            return engine.table(read_json(path, engine.Record))
        case "frontier":
            return frontier_record.table(read_json(path, frontier_record.Frontier))
        case "joint":
            comparison = read_json(path, joint_record.Comparison)
            return joint_record.table(comparison, comparison.rows[0].target)
        case "leaderboard":
            return _standings(read_json(path, Leaderboard))
        case "policy":
            return policy.table(read_json(path, policy.Record))
        case "predictor":
            return predictor.table(read_json(path, predictor.HeldOut))
    raise InputError(f"A page has the table {name}, which benchmarks/pages.py does not know.")


def _headlines(runs: Mapping[str, Record]) -> Iterator[str]:
    yield from ("| Run | Target | Speed-up | Over | Top-1, dense and pruned | Minutes |", "|---" * 6 + "|")
    for name, record in runs.items():
        result, title = record.result, beyond_int8.CASES[name].title
        speedup = result.speedup_over_best or result.speedup
        assert speedup and result.dense and result.pruned
        conversion = (result.best_baseline or "").partition("-")[2]
        over = CONVERSIONS.get(conversion, result.best_baseline)
        figures = (
            f"{result.dense.accuracy:.1f}%, {result.pruned.accuracy:.1f}% | {result.seconds.total / 60:.0f}"
        )
        asked = [f"{result.target.speedup:g}x" if result.target.speedup else "Fastest"]
        asked += [] if result.target.max_drop is None else [f"losing {result.target.max_drop:g}"]
        target = f"{', '.join(asked)}: {'met' if result.target_met else '**missed**'}"
        yield f"| {title} | {target} | {speedup.measured:.2f}x | {over} | {figures} |"


def _baselines(result: Result) -> Iterator[str]:
    yield from ("| Baseline | Speed-up | Top-1 |", "|---" * 3 + "|")
    for each in result.baselines or ():
        yield f"| `{each.name}` | {each.speedup:.2f}x | {each.accuracy:.1f} |"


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
    """A panel for each run of `optimize`, whose points were all timed on one machine."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    names = [name for name in PLOTTED if name in runs]
    for axes, name in zip(figure.subplots(1, len(names), sharex=True), names, strict=True):
        _draw(axes, runs[name].result)
        axes.set_title(beyond_int8.CASES[name].title, fontsize="medium")
    figure.supxlabel("measured latency, over the best free conversion's", fontsize="medium")
    figure.supylabel("top-1 (%)", fontsize="medium")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def _draw(axes: Axes, result: Result) -> None:
    speedup, drop, baselines = result.speedup_over_best, result.drop_points, result.baselines
    assert speedup and drop and baselines and result.dense and result.pruned
    best = next(each for each in baselines if each.name == result.best_baseline)
    assert best.test_accuracy
    axes.plot(best.speedup, result.dense.accuracy, "D", color="C7", label="as given, in PyTorch")
    axes.plot(1, best.test_accuracy, "s", color="C1", label="best free conversion")
    # The others are not scored on the test images.
    others = [best.speedup / each.speedup for each in baselines if each.name not in ("given", best.name)]
    on_axis = axes.get_xaxis_transform()
    axes.plot(others, [0.03] * len(others), "|", color="C1", transform=on_axis, label="other conversions")
    errors = [[drop.high - drop.measured], [min(drop.measured - drop.low, 100 - result.pruned.accuracy)]]
    point = 1 / speedup.measured, result.pruned.accuracy
    axes.errorbar(
        *point, errors, fmt="o", color="C0", elinewidth=0.6, label="vitprune, with its 95% interval"
    )
    axes.set_xscale("log")
    axes.set_xticks(TICKS, [f"{each:g}" for each in TICKS])
    axes.minorticks_off()
    axes.autoscale()
    axes.margins(0.1, 0.15)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
    plot(stored_runs()).savefig(PLOT, dpi=130)


if __name__ == "__main__":
    workloads.run(main)
