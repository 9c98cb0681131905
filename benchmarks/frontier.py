"""Accuracy against measured speed-up, for vitprune and its peers. Run it again to continue."""

import time
from dataclasses import replace
from functools import cache
from pathlib import Path

from benchmarks import peers, workloads
from benchmarks.frontier_record import OURS, Frontier, Point, Spent, encode, table
from benchmarks.peers import Draft
from benchmarks.workloads import PROGRESS, machine
from vitprune.compression.comparison import choose
from vitprune.compression.merges import with_merges
from vitprune.compression.search import Search
from vitprune.compression.space import SearchSpace
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.pacer import Pacer
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import Reference
from vitprune.run import Run
from vitprune.runtimes.base import Engine
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.onnx import OnnxRuntime
from vitprune.runtimes.timing import Repeats, time_side_by_side

PUBLISHED, INT8 = "published", "int8"
METHODS = (OURS, PUBLISHED, *peers.PEERS, INT8)
FLOAT_LEVERS = ("depth", "tokens")
REPEATS = Repeats(seconds=10, min_rounds=25)


class Bench:
    def __init__(self, name: str, config: Config, recovery_minutes: float) -> None:
        self._name, self._config, self._seconds = name, config, 60 * recovery_minutes
        self._evaluator = workloads.open_evaluator(name, config)
        # The teacher fits the head, and its outputs are shared, so they are on no method's clock.
        _ = self._evaluator.teacher.targets({}), self._evaluator.replacements
        self._dense = TorchEngine(self._evaluator.workload.dense)
        self.test = Reference(*run_over(self._dense, self._evaluator.workload.test, "cpu", PROGRESS))

    def measure(self, method: str, target: float | None) -> list[Point]:
        pruner = self._evaluator.workload.pruner
        if target is None:
            dense = Draft("dead tokens only", pruner.prune(Plan()))
            return [self._point(method, None, dense, Spent(0, 0, 0), quantized=True)]
        # A peer reads only the latency table, and the samples take ten times as long.
        read_profile = workloads.timed_profile if method in peers.PEERS else workloads.cached_profile
        profile, started = read_profile(self._name, self._evaluator), time.monotonic()
        draft, repair_seconds = self._draft(method, profile, target)
        found = time.monotonic() - repair_seconds
        epochs = self._recover(draft, self._seconds - repair_seconds)
        spent = Spent(found - started, time.monotonic() - found, epochs)
        points = [self._point(method, target, draft, spent)]
        if method == OURS:
            points.append(self._point(f"{OURS} + {INT8}", target, draft, spent, quantized=True))
        return points

    def _draft(self, method: str, profile: Profile, speedup: float) -> tuple[Draft, float]:
        """With the seconds of repair that it has had already."""
        if method in peers.PEERS:
            return peers.PEERS[method](self._evaluator, profile, speedup), 0.0
        levers, target = ("depth",) if method == PUBLISHED else FLOAT_LEVERS, Target(speedup)
        config = replace(self._config, levers=levers, speedup=speedup)
        if method == PUBLISHED:
            config = replace(config, algo="map", compare=())
        space = SearchSpace(config)
        profile = with_merges(space, profile, target, self._evaluator)
        search = Search(space, profile, target, self._evaluator, Run(config, PROGRESS))
        findings = search.findings()
        if method == PUBLISHED:
            plan, pruner = findings[0].result.plan, self._evaluator.workload.pruner
            return Draft(str(plan), pruner.prune(plan, pruner.identity_replacements())), 0.0
        plan = choose(findings, target, self._evaluator).winner.result.plan
        # The winner is repaired again, so that its repair alone counts toward its recovery.
        started = time.monotonic()
        return Draft(
            str(plan), self._evaluator.candidate(plan).model, plan.image_size
        ), time.monotonic() - started

    def _recover(self, draft: Draft, seconds: float) -> float:
        """Returns the epochs that the time was enough for."""
        teacher, pacer = self._evaluator.teacher, Pacer(seconds)
        if draft.needs_head:
            peers.refit_head(self._evaluator, draft)
        if not self._seconds:
            return 0.0
        before = teacher.score(draft.model, draft.image_size)
        plan = Plan(image_size=draft.image_size)
        return workloads.finetune(self._evaluator, draft.model, plan, before, pacer)[1]

    def _point(
        self, method: str, target: float | None, draft: Draft, spent: Spent, quantized: bool = False
    ) -> Point:
        workload, timer = self._evaluator.workload, self._evaluator.timer
        engine = self._in_int8(draft) if quantized else TorchEngine(draft.model)
        # Dynamic int8 scales each batch by its own range, so accuracy is measured at the deployed size.
        images, batch_size = workload.test.at(draft.image_size), workload.deployment.batch_size
        score = self.test.score(run_over(engine, images, "cpu", PROGRESS, f"Testing {method}", batch_size)[0])
        calls = [timer(self._dense), timer(engine, draft.image_size)]
        speedup = time_side_by_side(calls, REPEATS).speedup()
        runtime, correct = "onnx" if quantized else "torch", encode(score.correct)
        where = machine(workload.deployment.device)
        return Point(
            method, draft.description, runtime, speedup, correct, score.agreement, spent, where, target
        )

    def _in_int8(self, draft: Draft) -> Engine:
        workload, plan = self._evaluator.workload, Plan(image_size=draft.image_size, linear_precision="int8")
        runtime = OnnxRuntime(replace(workload.deployment, runtime="onnx"))
        return self._evaluator.quantize(workload.float_engine(draft.model, plan, runtime), plan, 1)


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--speedups", type=float, nargs="+", required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--recovery-minutes", type=float, help="default: the workload's")
    parser.add_argument("--out", type=Path, default=workloads.RESULTS)
    flags = parser.parse_args()
    name, minutes = flags.workload, flags.recovery_minutes
    minutes = workloads.WORKLOADS[name].recovery_minutes if minutes is None else minutes

    path = flags.out / f"frontier-{name}.json"
    frontier = read_json(path, Frontier) if path.exists() else Frontier(name, minutes, dense_correct="")
    if frontier.recovery_minutes != minutes:
        parser.error(
            f"{path} holds recoveries of {frontier.recovery_minutes:g} minutes. Choose another --out."
        )
    bench = cache(lambda: Bench(name, workloads.configure(flags), minutes))
    wanted = [
        (method, None if method == INT8 else target) for target in flags.speedups for method in flags.methods
    ]
    flags.out.mkdir(parents=True, exist_ok=True)
    for method, target in wanted:
        if not frontier.find(method, target):
            workloads.check_same_machine(path, (each.machine for each in frontier.points), flags.device)
            points, test = bench().measure(method, target), bench().test
            dense_correct = encode(test.score(test.dense_logits).correct)
            frontier = replace(frontier, dense_correct=dense_correct, points=(*frontier.points, *points))
            write_json(path, frontier)
    print(*table(frontier), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
