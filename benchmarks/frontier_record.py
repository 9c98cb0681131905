"""The frontier's results: their file, their table and their plot."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Floats, Masks
from vitprune.core.result import Estimate

OURS = "ours"
CLOSE_UP_POINTS = 12


@dataclass(frozen=True)
class Spent:
    search_seconds: float
    recovery_seconds: float
    epochs: float


@dataclass(frozen=True)
class Point:
    """All measured. `correct` has a 1 or a 0 for each test image, so that any two points can be paired."""

    method: str
    description: str
    runtime: str
    speedup: Estimate
    correct: str
    agreement: float
    spent: Spent
    machine: str
    target: float | None = None

    @property
    def accuracy(self) -> float:
        return 100 * float(decode(self.correct).mean())


@dataclass(frozen=True)
class Frontier:
    workload: str
    recovery_minutes: float
    dense_correct: str
    points: tuple[Point, ...] = ()

    def find(self, method: str, target: float | None) -> Point | None:
        return next((each for each in self.points if (each.method, each.target) == (method, target)), None)


def encode(correct: Masks | Floats) -> str:
    return "".join(map(str, correct.astype(int)))


def decode(correct: str) -> Masks:
    return np.array(list(correct)) == "1"


def signed(points: Estimate) -> str:
    return f"{points.measured:+.1f} ({points.low:+.1f} to {points.high:+.1f})"


def table(frontier: Frontier) -> str:
    lines = [
        "| Target | Method | Model | Speed-up | Top-1 | Agreement | Points lost | Above ours | Epochs |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for point in sorted(frontier.points, key=lambda each: (each.target or 0, each.runtime, -each.accuracy)):
        ours = frontier.find(OURS, point.target)
        missed = " ✗" if point.target and point.speedup.measured < point.target else ""
        cells = (
            f"{point.target:g}x" if point.target else "none",
            point.method,
            point.description,
            f"{point.speedup.measured:.2f}x ({point.runtime}){missed}",
            f"{point.accuracy:.1f}",
            f"{point.agreement:.1f}",
            _paired(frontier.dense_correct, point.correct),
            _paired(point.correct, ours.correct) if ours and ours != point else "",
            f"{point.spent.epochs:.1f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    machines = sorted({point.machine for point in frontier.points})
    caveat = " Equal minutes were thus not equal work." if len(machines) > 1 else ""
    return "\n".join([*lines, "", f"All measured, on {' and on '.join(machines)}.{caveat}"])


def plot(frontier: Frontier, path: Path) -> None:
    """A method that collapses would flatten the others, so the second panel is a close-up."""
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    whole, close_up = figure.subplots(1, 2)
    dense = 100 * float(decode(frontier.dense_correct).mean())
    for axes in (whole, close_up):
        axes.axhline(dense, c="grey", ls=":", label="dense")
        for method in dict.fromkeys(point.method for point in frontier.points):
            own = sorted(
                (each.speedup.measured, each.accuracy) for each in frontier.points if each.method == method
            )
            axes.plot(*np.transpose(own), "s--" if "int8" in method else "o-", label=method)
    best = max(dense, *(point.accuracy for point in frontier.points))
    close_up.set(title="close-up", ylim=(best - CLOSE_UP_POINTS, best + 1))
    whole.set(
        title=f"{frontier.workload}, {frontier.recovery_minutes:g} minutes of finetuning a point",
        ylabel="measured top-1 on the test images (%)",
    )
    figure.supxlabel("measured speed-up (dashed: on onnxruntime)", fontsize="medium")
    figure.legend(*whole.get_legend_handles_labels(), loc="outside right upper")
    figure.savefig(path, dpi=100)


def _paired(first: str, second: str) -> str:
    return signed(drop_interval(decode(first), decode(second)))
