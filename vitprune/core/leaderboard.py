"""The flags and the figures of `vitprune leaderboard`."""

from dataclasses import dataclass

from vitprune.core.errors import InputError
from vitprune.core.profile import ImagePasses
from vitprune.core.result import Estimate

MAX_EVALUATIONS = 256


@dataclass(frozen=True)
class LeaderboardFlags:
    """The first searcher is compared with each other one, after each count of `evaluations`."""

    searchers: tuple[str, ...] = ("ppo", "map", "greedy", "tpe", "evo")
    seeds: int = 30
    evaluations: tuple[int, ...] = (6, 12, 24)
    n_timesteps: int = 10_000
    n_trials: int = 150

    def __post_init__(self) -> None:
        if not self.searchers:
            raise InputError("--searchers needs one name at least.")
        if self.seeds < 2:
            raise InputError(f"--seeds must be 2 or more for an interval, not {self.seeds}.")
        if not all(1 <= each <= MAX_EVALUATIONS for each in self.evaluations):
            raise InputError(f"--evaluations are from 1 to {MAX_EVALUATIONS}.")
        if min(self.n_timesteps, self.n_trials) < 1:
            raise InputError("--n-timesteps and --n-trials must be 1 or more.")


@dataclass(frozen=True)
class Standing:
    """A searcher's means over the seeds. Each tuple has an entry for 1, 2, 3 and more evaluations.

    Attributes:
        regret_percent: How far its plan's error lies above the least of all plans that meet the target.
        regret_points: The top-1 that its plan lacks, beside that plan.
        above_lead_percent: Its regret less the first searcher's, paired by seed.
    """

    searcher: str
    seconds: float
    regret_percent: tuple[Estimate, ...]
    regret_points: tuple[Estimate, ...]
    above_lead_percent: tuple[Estimate, ...]


@dataclass(frozen=True)
class Leaderboard:
    """`speedups` are the least and the greatest of the seeds' targets, which are predicted."""

    flags: LeaderboardFlags
    source: str
    passes: ImagePasses
    speedups: tuple[float, float]
    standings: tuple[Standing, ...]
