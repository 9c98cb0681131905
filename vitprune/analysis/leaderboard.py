"""`vitprune leaderboard`: searchers' true regret on the bundled tables of measured plans.

It needs no weights.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import optuna

from vitprune.agents.base import Searcher, SearchOptions
from vitprune.agents.loop import search_loop
from vitprune.agents.registry import searcher_class
from vitprune.analysis.figures import leaderboard_figure
from vitprune.core.config import DEPTH_ENV
from vitprune.core.intervals import mean_interval
from vitprune.core.leaderboard import Leaderboard, LeaderboardFlags, Standing, TableStandings
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import Progress
from vitprune.core.stopwatch import Stopwatch
from vitprune.core.storage import atomic_path, write_json
from vitprune.core.study import Screening, Study
from vitprune.core.target import Target
from vitprune.envs.episodes import WORKING_LOSS
from vitprune.predictor.measured import MeasuredPlans, index_of
from vitprune.predictor.problem import Problem
from vitprune.runtimes.devices import torch_threads
from vitprune.store import bundled
from vitprune.store.run_folder import check_writable, read_policy

FIGURES, PLOT = "leaderboard.json", "leaderboard.png"
# The targets run from this share of the way to the greatest speed-up at which some plan still works, up to
# that speed-up. Nearer to 1, few plans are worth a look.
LEAST_TARGET_SHARE = 0.3


@dataclass(frozen=True)
class Regrets:
    """One search's regrets after each whole number of evaluations, and its seconds."""

    error_percent: Floats
    points: Floats
    seconds: float


def run_leaderboard(
    flags: LeaderboardFlags, out: Path, progress: Progress, agents: Mapping[str, Any]
) -> Leaderboard:
    """Lets each searcher search each table once for each seed, and writes the figures and their plot."""
    kinds = {name: searcher_class(name, DEPTH_ENV, "--searchers takes", agents) for name in flags.searchers}
    tables = {name: bundled.open_table(name) for name in flags.tables}
    check_writable("--out", out)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with torch_threads(1):
        board = Leaderboard(flags, tuple(_compete(*each, kinds, flags, progress) for each in tables.items()))
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / FIGURES, board)
    with atomic_path(out / PLOT) as scratch:
        leaderboard_figure(board).savefig(scratch, dpi=120)
    return board


def _compete(
    table_name: str,
    table: MeasuredPlans,
    kinds: Mapping[str, type[Searcher]],
    flags: LeaderboardFlags,
    progress: Progress,
) -> TableStandings:
    policy = read_policy(bundled.POLICIES / bundled.LEADERBOARD_POLICY)
    options = SearchOptions(timesteps=flags.n_timesteps, trials=flags.n_trials, initial_policy=policy)
    greatest = table.speedups[table.top1 >= (1 - WORKING_LOSS) * table.top1[0]].max()
    # Evenly spaced, so that a searcher without randomness has a spread too.
    speedups = (1 + (greatest - 1) * np.linspace(LEAST_TARGET_SHARE, 1, flags.seeds, endpoint=False)).tolist()
    regrets = {}
    for name, kind in kinds.items():
        seeds = progress.track(f"Searching {table_name} with {name}", range(flags.seeds))
        searchers = ((kind(name, replace(options, seed=1_000 * seed)), speedups[seed]) for seed in seeds)
        regrets[name] = [search(table, *each, max(flags.evaluations)) for each in searchers]
    standings = tuple(_standing(name, each, regrets[flags.searchers[0]]) for name, each in regrets.items())
    source = f"{table.profile.model}, on {table.profile.data}"
    return TableStandings(
        table_name, source, len(table.top1), table.passes, (speedups[0], speedups[-1]), standings
    )


def search(truth: MeasuredPlans, searcher: Searcher, speedup: float, evaluations: int) -> Regrets:
    """Returns one search's regrets.

    It learns only the rows that it asks for, and a miss counts as the worst.
    """

    def fit(samples: Collection[Sample]) -> Problem:
        return Problem.of(truth.profile.with_samples(samples), Target(speedup))

    def evaluate(plan: Plan) -> Sample:
        costs[int(index_of(plan.mask(truth.profile.depth)))] = study.screened_evaluations + len(costs) + 1
        return truth.sample(plan)

    costs: dict[int, float] = {}
    study, watch = Study(searcher.name, evaluate), Stopwatch()
    study.screening = Screening(truth.screen, truth.passes)
    search_loop(searcher, fit, study, evaluations)
    seconds, errors = watch.seconds, truth.errors
    allowed = np.flatnonzero(truth.speedups >= speedup)
    best, worst = allowed[errors[allowed].argmin()], allowed[errors[allowed].argmax()]
    chosen = [
        min(
            [worst, *(row for row in costs if costs[row] <= budget and truth.speedups[row] >= speedup)],
            key=errors.__getitem__,
        )
        for budget in range(1, evaluations + 1)
    ]
    accuracy = truth.top1
    return Regrets(100 * (errors[chosen] / errors[best] - 1), accuracy[best] - accuracy[chosen], seconds)


def _standing(name: str, own: Sequence[Regrets], lead: Sequence[Regrets]) -> Standing:
    regrets, lead_regrets = (np.array([each.error_percent for each in side]) for side in (own, lead))
    columns = (regrets, np.array([each.points for each in own]), regrets - lead_regrets)
    estimates = (tuple(map(mean_interval, each.T)) for each in columns)
    return Standing(name, float(np.mean([each.seconds for each in own])), *estimates)
