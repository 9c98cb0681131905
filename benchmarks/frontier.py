"""Compares a whole run of `vitprune optimize` with its peers, at one speed-up. Run it again to continue."""

import argparse
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks import beyond_int8, peers, workloads
from benchmarks.frontier_record import OURS, Frontier, Point, Spent, encode, table
from benchmarks.workloads import PROGRESS
from vitprune.budget import choose_budget
from vitprune.core.errors import InputError
from vitprune.core.result import Result
from vitprune.core.storage import read_json, write_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.load import load
from vitprune.pacer import Pacer
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import Reference
from vitprune.runtimes.base import Engine
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.timing import Repeats, time_side_by_side
from vitprune.store.model_files import read_model

REPEATS = Repeats(seconds=6, min_rounds=25)


class Bench:
    """Gives each peer the images, the runtime, the int8 and the time that our run had."""

    def __init__(self, case: str, ours: Result, data_root: Path) -> None:
        self._ours, self._folder = ours, beyond_int8.folder(case)
        if not self._folder.exists():
            raise InputError(f"{self._folder} is gone. Delete the stored result of {case}, to run it again.")
        config, given = beyond_int8.inputs(case, data_root)
        workload = load(config, PROGRESS, given)
        best = workloads.best_conversion(config, ours)
        budget = choose_budget(workload, config, ("bits",), 60 * (ours.time_limit or 0))
        self._evaluator = evaluator = Evaluator(workload, budget, PROGRESS)
        evaluator.deploy_on(best.runtime.tuned())
        # Our run also paid for the teacher's outputs. The peers share them, and so get them for free.
        evaluator.teacher.targets({})
        self._baseline = best.build(workload)[0]
        self.test = Reference(*run_over(TorchEngine(workload.dense), workload.test, "cpu", PROGRESS))

    def measure(self, method: str) -> Point:
        evaluator, ours = self._evaluator, self._ours
        seconds = ours.seconds.profile + ours.seconds.search + ours.seconds.compress
        if method == OURS:
            assert ours.plan and ours.recovery
            engine = evaluator.runtime.open(self._folder, lambda: read_model(self._folder))
            spent = Spent(seconds - ours.seconds.finetune, ours.seconds.finetune, ours.recovery.epochs)
            return self._point(method, beyond_int8.changes(ours.plan), engine, spent)
        started = time.monotonic()
        draft = peers.mildest(peers.PEERS[method](evaluator), self._is_fast_enough)
        if draft.needs_head:
            peers.refit_head(evaluator, draft)
        searched, before = time.monotonic() - started, evaluator.teacher.score(draft.model)
        epochs = workloads.finetune(evaluator, draft.model, draft.plan, before, Pacer(seconds - searched))[1]
        spent = Spent(searched, time.monotonic() - started - searched, epochs)
        return self._point(method, draft.description, evaluator.engine(draft.model, draft.plan), spent)

    def _is_fast_enough(self, draft: peers.Draft) -> bool:
        evaluator = self._evaluator
        engine = evaluator.workload.float_engine(draft.model, draft.plan, evaluator.runtime)
        engine = evaluator.quantize(engine, draft.plan, evaluator.budget.quick_repair_images)
        return evaluator.speedup_of(engine, dense=self._baseline).measured >= (self._ours.target.speedup or 0)

    def _point(self, method: str, description: str, engine: Engine, spent: Spent) -> Point:
        evaluator = self._evaluator
        batch_size = evaluator.workload.deployment.batch_size
        logits = run_over(engine, evaluator.workload.test, "cpu", PROGRESS, "Testing", batch_size)[0]
        timing = time_side_by_side([evaluator.timer(self._baseline), evaluator.timer(engine)], REPEATS)
        return Point(method, description, timing.speedup(), encode(self.test.score(logits).correct), spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", choices=beyond_int8.CASES, default="caltech", help="a run with a --speedup")
    parser.add_argument("--methods", nargs="+", choices=peers.PEERS, default=list(peers.PEERS))
    workloads.add_data_root(parser)
    parser.add_argument("--out", type=Path, default=workloads.RESULTS)
    flags = parser.parse_args()
    record = beyond_int8.measure(flags.case, flags.data_root, flags.out / beyond_int8.RESULTS.name)
    if not (speedup := record.result.target.speedup):
        parser.error(f"{flags.case} has no --speedup for the peers to reach.")
    bench = cache(lambda: Bench(flags.case, record.result, flags.data_root))
    path = flags.out / f"frontier-{flags.case}.json"
    frontier = read_json(path, Frontier) if path.exists() else Frontier(record.machine, speedup, "")
    for method in (OURS, *flags.methods):
        if all(each.method != method for each in frontier.points):
            workloads.check_same_machine(path, [frontier.machine], "cpu")
            point, test = bench().measure(method), bench().test
            dense_correct = encode(test.score(test.dense_logits).correct)
            frontier = replace(frontier, dense_correct=dense_correct, points=(*frontier.points, point))
            write_json(path, frontier)
    print(*table(frontier), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
