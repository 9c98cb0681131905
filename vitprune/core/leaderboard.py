"""The flags and the figures of `vitprune leaderboard`."""

from dataclasses import dataclass
from typing import ClassVar

from vitprune.core.config import TABLE_ENVS
from vitprune.core.errors import InputError
from vitprune.core.flags import check_ranges, option
from vitprune.core.profile import ImagePasses
from vitprune.core.result import Estimate

MAX_EVALUATIONS = 256


@dataclass(frozen=True)
class LeaderboardFlags:
    """The first searcher is compared with each other one, after each count of `evaluations`."""

    searchers: tuple[str, ...] = option(
        ("ppo", "map", "greedy", "tpe", "evo", "cem", "random"), "names or module:Class; the first leads"
    )
    tables: tuple[str, ...] = option(tuple(TABLE_ENVS.values()), "the tables of measured plans to search")
    seeds: int = option(30, "each with its own target", least=2)
    evaluations: tuple[int, ...] = option((6, 12, 24), "the budgets to compare at")
    n_timesteps: int = option(10_000, "PPO's and DQN's steps", least=1, short="-n")
    n_trials: int = option(150, "the trials of tpe and random, and of each iteration of cem", least=1)

    def __post_init__(self) -> None:
        check_ranges(self)
        if not (self.searchers and self.tables):
            raise InputError("--searchers and --tables each need one name at least.")
        if not all(1 <= each <= MAX_EVALUATIONS for each in self.evaluations):
            raise InputError(f"--evaluations are from 1 to {MAX_EVALUATIONS}.")


@dataclass(frozen=True)
class Standing:
    """A searcher's means over the seeds. Each tuple has an entry for 1, 2, 3 and more evaluations.

    Attributes:
        seconds: The wall time of one search.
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
class TableStandings:
    """The searchers' standings on one table of measured `plans`.

    Attributes:
        speedups: The least and the greatest of the seeds' targets, which are predicted.
    """

    table: str
    source: str
    plans: int
    passes: ImagePasses
    speedups: tuple[float, float]
    standings: tuple[Standing, ...]


@dataclass(frozen=True)
class Leaderboard:
    """What `leaderboard.json` holds."""

    format_version: ClassVar[int] = 2

    flags: LeaderboardFlags
    tables: tuple[TableStandings, ...]
