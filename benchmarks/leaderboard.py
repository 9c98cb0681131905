"""What `benchmarks.search` stores, and its table."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.frontier_record import decode
from vitprune.core.intervals import CONFIDENCE, mean_interval
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import Sample

LEAD = "ppo"
RESAMPLES = 2_000


@dataclass(frozen=True)
class Entry:
    """One search. `seconds` leaves out the real evaluations, which cost all searchers the same."""

    searcher: str
    seed: int
    plan: Plan
    evaluations: int
    seconds: float
    predicted_regret_points: float
    meets_target: bool = True


@dataclass(frozen=True)
class Verdict:
    """After the quick repair. `correct` has a digit for each test image."""

    plan: Plan
    accuracy: float
    logit_error: float
    correct: str


@dataclass(frozen=True)
class Leaderboard:
    """`samples` are all searchers' evaluations, which they share."""

    speedup: float
    evaluations: int
    machine: str
    entries: tuple[Entry, ...] = ()
    verdicts: tuple[Verdict, ...] = ()
    samples: tuple[Sample, ...] = ()

    def verdict(self, plan: Plan) -> Verdict | None:
        return next((each for each in self.verdicts if each.plan == plan), None)


def table(board: Leaderboard) -> str:
    dense = board.verdict(Plan())
    assert dense is not None
    columns = ["Searcher", "Predicted regret", "Evaluations", "Seconds", "Points lost", "Logit error"]
    columns += ["PPO's lead", "PPO"]
    title = (
        f"At a predicted {board.speedup:g}x, with {board.evaluations} evaluations, on {board.machine}. "
        f"The dense model scores {dense.accuracy:.1f}%. All but the predicted regret is measured."
    )
    rows = [columns, ["---"] * len(columns), *_rows(board, dense)]
    return "\n".join([title, "", *(f"| {' | '.join(row)} |" for row in rows), ""])


def _rows(board: Leaderboard, dense: Verdict) -> Iterator[list[str]]:
    def verdicts(searcher: str) -> list[Verdict]:
        return list(
            filter(None, (board.verdict(each.plan) for each in board.entries if each.searcher == searcher))
        )

    for searcher in dict.fromkeys(entry.searcher for entry in board.entries):
        entries, own = [each for each in board.entries if each.searcher == searcher], verdicts(searcher)
        accuracy = np.array([each.accuracy for each in own])
        row = [
            searcher if all(each.meets_target for each in entries) else f"{searcher} (MISSED the target)",
            _over_seeds(np.array([each.predicted_regret_points for each in entries]), 2),
            f"{np.mean([each.evaluations for each in entries]):.1f}",
            f"{np.mean([each.seconds for each in entries]):.1f}",
            _over_seeds(dense.accuracy - accuracy, 1),
            _over_seeds(np.array([each.logit_error for each in own]), 2),
        ]
        yield row + (_lead(verdicts(LEAD), own) if verdicts(LEAD) and searcher != LEAD else ["", ""])


def _over_seeds(values: Floats, digits: int) -> str:
    """The mean, with Student's interval."""
    if len(values) < 2:
        return f"{values.mean():.{digits}f}"
    mean = mean_interval(values)
    return f"{mean.measured:.{digits}f} ± {mean.high - mean.measured:.{digits}f}"


def _lead(ours: list[Verdict], theirs: list[Verdict]) -> list[str]:
    """In points, with a bootstrap interval over the seeds and the paired test images."""
    rng = np.random.default_rng(0)
    own, other = (
        np.array([100.0 * decode(each.correct) for each in verdicts]) for verdicts in (ours, theirs)
    )
    leads = [
        rng.choice(
            rng.choice(own, len(own)).mean(0) - rng.choice(other, len(other)).mean(0), own.shape[1]
        ).mean()
        for _ in range(RESAMPLES)
    ]
    low, high = np.quantile(leads, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]).round(9) + 0.0
    lead = round(own.mean() - other.mean(), 9) + 0.0
    return [f"{lead:+.1f} ({low:.1f} to {high:.1f})", "wins" if low > 0 else "loses" if high < 0 else "ties"]
