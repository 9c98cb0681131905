"""The searchers' leaderboard: regret, and real accuracy at equal evaluations. Run it again to continue."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.arenas import Arena, workload_arena
from benchmarks.frontier_record import encode
from benchmarks.leaderboard import Entry, Leaderboard, Verdict, table
from benchmarks.workloads import PROGRESS
from vitprune.agents import exact
from vitprune.agents.base import SearchOptions
from vitprune.agents.loop import Study, search_loop
from vitprune.agents.registry import SEARCHERS
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.predictor.sites.fit import build_problem
from vitprune.predictor.sites.problem import SiteProblem

OPTIONS = SearchOptions()
NAMES = [name for name, kind in SEARCHERS.items() if issubclass(SiteProblem, kind.problem_type)]


def compete(board: Leaderboard, arena: Arena, name: str, seed: int) -> Leaderboard:
    """The board with one more entry. The searcher learns only the samples that it asks for."""
    shared, evaluation_seconds = {sample.plan: sample for sample in board.samples}, []
    learn_scores = partial(arena.learn_scores, seed=seed)

    def fit(samples: Collection[Sample]) -> SiteProblem:
        problem = build_problem(arena.profile.with_samples(samples), Target(board.speedup))
        return replace(problem, learn_scores=learn_scores)

    def evaluate(plan: Plan) -> Sample:
        if plan not in shared:
            started = time.monotonic()
            shared[plan] = arena.evaluate(plan)
            evaluation_seconds.append(time.monotonic() - started)
        return shared[plan]

    searcher = SEARCHERS[name](name, replace(OPTIONS, seed=1_000 * seed, whole_front=name == "ppo"), PROGRESS)
    study, started = Study(name, evaluate), time.monotonic()
    study.screening = arena.screening()
    plans = search_loop(searcher, fit, study, board.evaluations)
    seconds, start = time.monotonic() - started - sum(evaluation_seconds), fit(())
    # The first plan to be evaluated is the first round's best proposal.
    proposed, chosen = (start.encode(plan) for plan in (next(iter(study.samples)), plans[0]))
    regret = float(start.predict(exact.contenders(start)).objective.max() - start.predict(proposed).objective)
    entry = Entry(name, seed, plans[0], len(plans), seconds, regret, not start.predict(chosen).shortfall)
    return replace(board, entries=(*board.entries, entry), samples=tuple(shared.values()))


def judged(board: Leaderboard, arena: Callable[[], Arena], plan: Plan) -> Leaderboard:
    if board.verdict(plan):
        return board
    score = arena().test(plan)
    verdict = Verdict(plan, score.accuracy, score.logit_error, encode(score.correct))
    return replace(board, verdicts=(*board.verdicts, verdict))


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--speedups", type=float, nargs="+", default=[1.3, 1.6])
    parser.add_argument("--searchers", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--evaluations", type=int, default=Config.evaluations)
    parser.add_argument("--work-threads", type=int, help="once the profile is measured, to share the cores")
    parser.add_argument("--out", type=Path, default=workloads.ROOT / "benchmarks" / "results")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    arena = cache(partial(workload_arena, flags))
    for speedup in flags.speedups:
        path = flags.out / f"search-{flags.workload}-{speedup:g}x.json"
        board = Leaderboard(speedup, flags.evaluations, workloads.machine(flags.device))
        board = read_json(path, Leaderboard) if path.exists() else board
        if board.evaluations != flags.evaluations:
            parser.error(f"{path} was made with --evaluations {board.evaluations}. Choose another --out.")
        done = {(entry.searcher, entry.seed) for entry in board.entries}
        for seed in range(flags.seeds):
            for name in (name for name in flags.searchers if (name, seed) not in done):
                board = compete(board, arena(), name, seed)
                write_json(path, board)
        for plan in (Plan(), *(entry.plan for entry in board.entries)):
            board = judged(board, arena, plan)
            write_json(path, board)
        print(table(board))


if __name__ == "__main__":
    workloads.run(main)
