"""The frontier's results: their file and their table."""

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
    speedup: Estimate
    correct: str
    spent: Spent


@dataclass(frozen=True)
class Frontier:
    """The methods' points, ours first, for a `target` speed-up over the best baseline."""

    machine: str
    target: float
    dense_correct: str
    points: tuple[Point, ...] = ()


def encode(correct: Masks | Floats) -> str:
    return "".join(map(str, correct.astype(int)))


def decode(correct: str) -> Masks:
    return np.array(list(correct)) == "1"


def signed(points: Estimate) -> str:
    return f"{points.measured:+z.1f} ({points.low:+z.1f} to {points.high:+z.1f})"


def table(frontier: Frontier) -> Iterator[str]:
    yield "| Method | Model | Speed-up | Top-1 | Above ours | Minutes | Epochs |"
    yield "|---" * 7 + "|"
    ours, *others = frontier.points
    for point in (ours, *sorted(others, key=lambda each: -_top1(each.correct))):
        cells = (
            point.method,
            point.description,
            f"{point.speedup.measured:.2f}x" + " ✗" * (point.speedup.measured < frontier.target),
            f"{_top1(point.correct):.1f}",
            "" if point is ours else signed(drop_interval(decode(point.correct), decode(ours.correct))),
            f"{(point.spent.search_seconds + point.spent.recovery_seconds) / 60:.1f}",
            f"{point.spent.epochs:.1f}",
        )
        yield f"| {' | '.join(cells)} |"
    dense = _top1(frontier.dense_correct)
    yield f"\nThe dense model's top-1 is {dense:.1f}, and ✗ misses {frontier.target:g}x."


def _top1(correct: str) -> float:
    return 100 * float(decode(correct).mean())
