"""The joint benchmark's results: their file and their table."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.frontier_record import Spent, signed
from vitprune.core.plan import Plan
from vitprune.core.result import Estimate
from vitprune.core.target import Target


@dataclass(frozen=True)
class Row:
    """All measured, on the exported file. `correct` has a 1 or a 0 for each test input."""

    method: str
    target: Target
    plan: Plan
    speedup: Estimate
    fewer_params: float
    accuracy: float
    agreement: float
    lost: Estimate
    correct: str
    spent: Spent
    machine: str
    above_ours: Estimate | None = None


@dataclass(frozen=True)
class Comparison:
    workload: str
    recovery_minutes: float
    device: str
    batch_size: int
    rows: tuple[Row, ...] = ()

    def find(self, method: str, target: Target) -> Row | None:
        return next((row for row in self.rows if (row.method, row.target) == (method, target)), None)


def table(comparison: Comparison, target: Target) -> Iterator[str]:
    rows = [row for row in comparison.rows if row.target == target]
    yield "| Method | Speed-up | Fewer parameters | Score | Points lost | Above ours | Epochs |"
    yield "|---" * 7 + "|"
    for row in rows:
        misses = (row.speedup.measured < (target.speedup or 0), row.fewer_params < (target.fewer_params or 0))
        cells = (
            row.method,
            f"{row.speedup.measured:.2f}x" + " ✗" * misses[0],
            f"{row.fewer_params:.1f}%" + " ✗" * misses[1],
            f"{row.accuracy:.1f}",
            signed(row.lost),
            signed(row.above_ours) if row.above_ours else "",
            f"{row.spent.epochs:.1f}",
        )
        yield f"| {' | '.join(cells)} |"
    yield f"\nMeasured on {rows[0].machine}. The target is {target}; ✗ misses it."
