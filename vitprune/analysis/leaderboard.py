"""`vitprune leaderboard`: searchers' true regret on the bundled ground truth. It needs no weights."""

import inspect
import pkgutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import optuna

from vitprune.agents.base import Searcher, SearchOptions
from vitprune.agents.loop import Screening, Study, search_loop
from vitprune.agents.registry import searchers_for
from vitprune.analysis.figures import leaderboard_figure
from vitprune.core.config import DEPTH_ENV
from vitprune.core.errors import InputError, first_line
from vitprune.core.ground_truth import GroundTruth
from vitprune.core.intervals import mean_interval
from vitprune.core.leaderboard import Leaderboard, LeaderboardFlags, Standing
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import Progress
from vitprune.core.storage import atomic_path, read_json, write_json
from vitprune.core.target import Target
from vitprune.envs import bundled
from vitprune.outputs.run_folder import check_writable, read_policy
from vitprune.pacer import Stopwatch
from vitprune.predictor.sites.fit import build_problem
from vitprune.predictor.sites.problem import SiteProblem
from vitprune.runtimes.devices import torch_threads

FIGURES, PLOT = "leaderboard.json", "leaderboard.png"
# Of the way from 1 to the greatest speed-up. Nearer either end, few plans are worth a look.
TARGET_SHARES = (0.2, 0.7)


@dataclass(frozen=True)
class Outcome:
    """One search's regrets after each whole number of evaluations, and its seconds."""

    error_percent: Floats
    points: Floats
    seconds: float


def run_leaderboard(flags: LeaderboardFlags, out: Path, progress: Progress) -> Leaderboard:
    kinds = {name: searcher_class(name) for name in flags.searchers}
    check_writable("--out", out)
    truth = read_json(bundled.GROUND_TRUTH, GroundTruth)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    policy = read_policy(bundled.POLICIES / DEPTH_ENV)
    options = SearchOptions(timesteps=flags.n_timesteps, trials=flags.n_trials, initial_policy=policy)
    greatest = build_problem(truth.profile, Target()).greatest_speedup
    # Evenly spaced, so that a searcher without randomness has a spread too.
    speedups = (1 + (greatest - 1) * np.linspace(*TARGET_SHARES, flags.seeds)).tolist()
    outcomes = {}
    with torch_threads(1):
        for name, kind in kinds.items():
            seeds = progress.track(f"Searching with {name}", range(flags.seeds))
            searchers = ((kind(name, replace(options, seed=1_000 * seed)), speedups[seed]) for seed in seeds)
            outcomes[name] = [search(truth, *each, max(flags.evaluations)) for each in searchers]
    standings = (_standing(name, each, outcomes[flags.searchers[0]]) for name, each in outcomes.items())
    source = f"{truth.profile.model}, on {truth.profile.data}"
    board = Leaderboard(flags, source, truth.passes, (speedups[0], speedups[-1]), tuple(standings))
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / FIGURES, board)
    with atomic_path(out / PLOT) as scratch:
        leaderboard_figure(board).savefig(scratch, dpi=120)
    return board


def searcher_class(name: str) -> type[Searcher]:
    offered = searchers_for(SiteProblem)
    advice = f"--searchers takes {', '.join(offered)}, or your Searcher as module:Class"
    try:
        kind = pkgutil.resolve_name(name) if ":" in name else offered.get(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{advice}, from PYTHONPATH. {name} fails: {first_line(error)}.") from error
    if not (isinstance(kind, type) and issubclass(kind, Searcher)):
        raise InputError(f"{advice}, not {name}.")
    if len(inspect.signature(kind.search).parameters) != 1:
        raise InputError(f"The search method of {name} must take no argument. Write it as search(self).")
    return kind


def search(truth: GroundTruth, searcher: Searcher, speedup: float, evaluations: int) -> Outcome:
    """The searcher learns only the rows that it asks for. A miss counts as the worst plan."""

    def fit(samples: Collection[Sample]) -> SiteProblem:
        return build_problem(truth.profile.with_samples(samples), Target(speedup))

    def evaluate(plan: Plan) -> Sample:
        costs[truth.index(plan)] = study.screened_evaluations + len(costs) + 1
        return truth.sample(plan)

    costs: dict[int, float] = {}
    study, watch = Study(searcher.name, evaluate), Stopwatch()
    study.screening = Screening(truth.screen, truth.passes)
    search_loop(searcher, fit, study, evaluations)
    seconds, errors = watch.seconds, truth.errors
    allowed = np.flatnonzero(fit(()).predict(truth.masks).shortfall == 0)
    best, worst = allowed[errors[allowed].argmin()], allowed[errors[allowed].argmax()]
    chosen = [
        min(
            [worst, *(row for row in costs if costs[row] <= budget and row in allowed)],
            key=errors.__getitem__,
        )
        for budget in range(1, evaluations + 1)
    ]
    accuracy = np.array(truth.accuracy)
    return Outcome(100 * (errors[chosen] / errors[best] - 1), accuracy[best] - accuracy[chosen], seconds)


def _standing(name: str, own: Sequence[Outcome], lead: Sequence[Outcome]) -> Standing:
    regrets, lead_regrets = (np.array([each.error_percent for each in side]) for side in (own, lead))
    columns = (regrets, np.array([each.points for each in own]), regrets - lead_regrets)
    estimates = (tuple(map(mean_interval, each.T)) for each in columns)
    return Standing(name, float(np.mean([each.seconds for each in own])), *estimates)
