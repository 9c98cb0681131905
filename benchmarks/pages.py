"""The tables of the README and of docs/benchmarks.md, and the README's plot, from the result files."""

import argparse
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import beyond_int8, joint_record, policy, predictor, workloads
from benchmarks.beyond_int8 import Record
from benchmarks.workloads import RESULTS, ROOT
from vitprune.core.leaderboard import Leaderboard
from vitprune.core.result import Estimate, Result
from vitprune.core.storage import read_json

PAGES, PLOT = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md"), RESULTS / "beyond-int8.png"
TABLE = re.compile(r"(?<=<!-- table: )([\w-]+) -->\n.*?(?=<!-- end -->)", re.DOTALL)
# The run whose baselines are shown.
SHOWN = "2x"
TICKS = (0.3, 0.5, 0.7, 1, 1.5, 2, 3)
# These points have a close neighbour.
LEFT_LABELS = ("1.5x", "2x")
# By the baseline's name after its runtime.
REFERENCES = {"": "The float model", "int8": "Plain int8", "int8-tuned": "Tuned int8"}
HEADLINES = {
    "1.5x": "`optimize`, asked for 1.5x over the best free conversion",
    "2x": "The same, asked for 2x",
    "2x-long": "The same, with `--time-limit 120`",
    "3x": "Asked for 3x",
    "fixed-size": "Asked for 1.5x, with the image size fixed",
    "max-drop": "`optimize --max-drop 1` alone",
    "depth": "`ViTPrune-v0`, by depth alone",
    "vit-base": "ViT-B on ImageNet, asked for 1.5x, from 800 images without labels",
    "digits": "`make run`, on the digits",
}


def stored_runs() -> dict[str, Record]:
    paths = {name: beyond_int8.RESULTS / f"{name}.json" for name in beyond_int8.CASES}
    return {name: read_json(path, Record) for name, path in paths.items() if path.exists()}


def filled(page: Path) -> str:
    """The page's text, with each marked table as the result files give it."""
    runs, steel = stored_runs(), read_json(RESULTS / "joint-resnet18-steel.json", joint_record.Comparison)
    held_out = read_json(RESULTS / "predictor-dinov2-caltech101-1.5x.json", predictor.HeldOut)
    tables = {
        "runs": beyond_int8.table(runs),
        "headlines": _headlines(runs),
        "baselines": _baselines(runs[SHOWN].result),
        "leaderboard": _standings(read_json(RESULTS / "leaderboard.json", Leaderboard)),
        "policies": policy.table(read_json(RESULTS / "policy.json", policy.Record)),
        "predictor": predictor.table(held_out),
        "steel": joint_record.table(steel, steel.rows[0].target).splitlines(),
    }
    text = page.read_text(encoding="utf-8")
    return TABLE.sub(lambda match: "\n".join([f"{match[1]} -->", *tables[match[1]], ""]), text)


def _headlines(runs: Mapping[str, Record]) -> Iterator[str]:
    yield from ("| Run | Speed-up | Over | Top-1, dense and pruned | Minutes |", "|---" * 5 + "|")
    for name in filter(runs.__contains__, HEADLINES):
        result = runs[name].result
        speedup = result.speedup_over_best or result.speedup
        assert speedup and result.dense and result.pruned
        conversion = (result.best_baseline or "").partition("-")[2]
        over = REFERENCES.get(conversion, result.best_baseline)
        figures = (
            f"{result.dense.accuracy:.1f}%, {result.pruned.accuracy:.1f}% | {result.seconds.total / 60:.0f}"
        )
        yield f"| {HEADLINES[name]} | {speedup.measured:.2f}x | {over} | {figures} |"


def _baselines(result: Result) -> Iterator[str]:
    yield from ("| Baseline | Speed-up | Top-1 |", "|---" * 3 + "|")
    for each in result.baselines or ():
        yield f"| `{each.name}` | {each.speedup:.2f}x | {each.accuracy:.1f} |"


def _standings(board: Leaderboard) -> Iterator[str]:
    counts = board.flags.evaluations
    yield f"| Searcher | {' | '.join(f'{count} evaluations' for count in counts)} | Seconds |"
    yield "|---" * (len(counts) + 2) + "|"
    for each in board.standings:
        cells = (_regret(each.regret_percent[n - 1], each.above_lead_percent[n - 1]) for n in counts)
        yield f"| `{each.searcher}` | {' | '.join(cells)} | {each.seconds:.1f} |"


def _regret(mean: Estimate, above_lead: Estimate) -> str:
    mark = " ▲" if above_lead.low > 0 else " ▼" if above_lead.high < 0 else ""
    return f"{mean.measured:.2f} ± {mean.high - mean.measured:.2f}{mark}"


def plot(runs: Mapping[str, Record]) -> Figure:
    """Each latency is a multiple of the best baseline's in the same run, so that CPUs can share the axis."""
    figure, shown = Figure(figsize=(6.4, 3.4), layout="constrained"), runs[SHOWN].result
    axes = figure.subplots()

    def label(name: str, point: tuple[float, float]) -> None:
        offset, side = (-6, "right") if name in LEFT_LABELS else (6, "left")
        axes.annotate(
            name, point, (offset, 0), textcoords="offset points", ha=side, va="center", size="small"
        )

    assert shown.dense and shown.baselines
    best = next(each.speedup for each in shown.baselines if each.name == shown.best_baseline)
    for each in shown.baselines:
        # Only two are scored on the test images, so the others get a mark on the axis.
        if accuracy := shown.dense.accuracy if each.name == "given" else each.test_accuracy:
            axes.plot(best / each.speedup, accuracy, "s", color="C1")
            label(each.name, (best / each.speedup, accuracy))
        else:
            axes.axvline(best / each.speedup, ymax=0.05, color="C1")
    for name in filter(runs.__contains__, HEADLINES):
        result = runs[name].result
        is_same_model = beyond_int8.CASES[name].workload == beyond_int8.CASES[SHOWN].workload
        if is_same_model and result.speedup_over_best and result.pruned and (drop := result.drop_points):
            point = 1 / result.speedup_over_best.measured, result.pruned.accuracy
            errors = [[drop.high - drop.measured], [drop.measured - drop.low]]
            axes.errorbar(*point, errors, fmt="o", color="C0", elinewidth=0.4)
            label(name, point)
    axes.plot([], "o", color="C0", label="vitprune optimize, with 95% intervals")
    axes.plot([], "s", color="C1", label="free conversions; the others are on the axis")
    axes.set(xscale="log", xlabel="latency over the best free conversion's", ylabel="top-1 (%)")
    axes.set_xticks(TICKS, [f"{each:g}" for each in TICKS])
    axes.minorticks_off()
    axes.margins(0.1, 0.12)
    axes.set_title("DINOv2-small, finetuned on Caltech-101: measured on 2 cores", fontsize="medium")
    axes.legend(loc="center right", fontsize="small")
    return figure


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page in PAGES:
        page.write_text(filled(page), encoding="utf-8")
    plot(stored_runs()).savefig(PLOT, dpi=130)


if __name__ == "__main__":
    workloads.run(main)
