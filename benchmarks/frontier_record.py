"""The frontier's results: their file and their table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Floats, Masks
from vitprune.core.result import Estimate

OURS = "ours"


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
        return _top1(self.correct)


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
    return f"{points.measured:+z.1f} ({points.low:+z.1f} to {points.high:+z.1f})"


def table(frontier: Frontier) -> Iterator[str]:
    yield "| Method | Model | Speed-up | Top-1 | Points lost | Above ours | Search minutes | Epochs |"
    yield "|---" * 8 + "|"
    targets = sorted({each.target for each in frontier.points if each.target})
    for point in sorted(frontier.points, key=_place):
        ours = frontier.find(OURS, point.target)
        is_slow = point.target and point.speedup.measured < point.target
        cells = (
            f"{point.method}, for {point.target:g}x" if point.target and len(targets) > 1 else point.method,
            point.description,
            f"{point.speedup.measured:.2f}x" + " ✗" * bool(is_slow),
            f"{point.accuracy:.1f}",
            _paired(frontier.dense_correct, point.correct),
            _paired(point.correct, ours.correct) if ours and ours != point else "",
            f"{point.spent.search_seconds / 60:.1f}",
            f"{point.spent.epochs:.1f}",
        )
        yield f"| {' | '.join(cells)} |"
    machine, dense = frontier.points[0].machine, _top1(frontier.dense_correct)
    yield f"\nMeasured on {machine}. The dense model's top-1 is {dense:.1f}."
    if targets:
        yield f"The target is {' or '.join(f'{each:g}x' for each in targets)}; ✗ misses it."


def _place(point: Point) -> tuple[float, bool, float]:
    """By target, float before int8, and the most accurate first."""
    return point.target or math.inf, point.runtime != "torch", -point.accuracy


def _top1(correct: str) -> float:
    return 100 * float(decode(correct).mean())


def _paired(first: str, second: str) -> str:
    return signed(drop_interval(decode(first), decode(second)))
