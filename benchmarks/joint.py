"""JointCompress-v0 against its baselines and ablations, at one target. Run it again to continue."""

import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import joint_workloads, workloads
from benchmarks.frontier_record import Spent, decode, encode
from benchmarks.joint_record import Comparison, Row, table
from benchmarks.workloads import PROGRESS
from vitprune.compression.search import Search
from vitprune.compression.space import SearchSpace
from vitprune.core.config import Config
from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Plan, Precision
from vitprune.core.profile import Profile
from vitprune.core.result import Estimate
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.pacer import Pacer
from vitprune.predictor.probes import random_row
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Layers
from vitprune.pruning.batches import run_over
from vitprune.pruning.layers import trace_calls
from vitprune.pruning.metrics import Reference
from vitprune.pruning.sizes import count_parameters
from vitprune.pruning.tasks import CLASSIFICATION
from vitprune.run import Run
from vitprune.runtimes.base import Engine
from vitprune.runtimes.timing import Repeats, time_side_by_side

OURS, DENSE, INT8, SEQUENTIAL = "ppo", "dense", "int8", "sequential"
METHODS = (OURS, DENSE, INT8, "amc", "haq", "decore", "uniform", "dqn", SEQUENTIAL)
REPEATS = Repeats(seconds=5, min_rounds=25)
# The profile draws its own plans from the run's seed, which is 0.
LATENCY_PLANS, LATENCY_SEED = 20, 1


class Bench:
    """Every searcher has the same profile, real evaluations, repair and minutes of finetuning."""

    def __init__(
        self, evaluator: Evaluator, profile: Profile, config: Config, recovery_minutes: float
    ) -> None:
        self._evaluator, self._profile, self._config, self._seconds = (
            evaluator,
            profile,
            config,
            60 * recovery_minutes,
        )
        self._test = Reference(*self._outputs(evaluator.dense_engine, Plan()), evaluator.workload.metric)

    def measure(self, method: str, target: Target, ours: Row | None) -> list[Row]:
        if method == SEQUENTIAL:
            return self._ablations(target, ours)
        started = time.monotonic()
        if method in (DENSE, INT8):
            dense = Candidate(Plan(), self._evaluator.workload.dense, self._evaluator.teacher.dense_score)
            plan = self._in_int8(Plan()) if method == INT8 else Plan()
            return [self._row(method, target, dense, plan, Spent(0, 0, 0), ours)]
        plan = self._search(method, target, self._config)
        searched = time.monotonic() - started
        candidate, spent = self._finetune(self._evaluator.candidate(plan), searched)
        return [self._row(method, target, candidate, plan, spent, ours)]

    def latency_errors(self) -> np.ndarray:
        """In percent of the measured time, for plans that the profile has not seen."""
        problem, rng = Problem.of(self._profile, Target()), np.random.default_rng(LATENCY_SEED)
        errors = []
        for _ in PROGRESS.track("Timing random plans", range(LATENCY_PLANS)):
            choices = random_row(Layers(self._profile), rng)
            speedup = self._evaluator.speedup(problem.decode(choices)).measured
            errors.append(100 * abs(problem.outcome(choices).latency_share * speedup - 1))
        return np.array(errors)

    def _ablations(self, target: Target, ours: Row | None) -> list[Row]:
        """One model, step by step. Its widths are chosen in float, for the speed-up that int8 leaves over."""
        started, from_int8 = time.monotonic(), max(self._evaluator.speedup(self._in_int8(Plan())).measured, 1)
        aim = replace(target, speedup=target.speedup and max(target.speedup / from_int8, 1.0))
        in_float = self._search(OURS, aim, replace(self._config, levers=("depth", "width")))
        both, spent = self._in_int8(in_float), Spent(time.monotonic() - started, 0, 0)
        candidate = self._evaluator.candidate(in_float)
        names = {"pruning": in_float, "pruning + int8": both}
        rows = [self._row(name, target, candidate, plan, spent, ours) for name, plan in names.items()]
        candidate, spent = self._finetune(candidate, spent.search_seconds)
        names = {"pruning + distillation": in_float, SEQUENTIAL: both}
        return rows + [self._row(name, target, candidate, plan, spent, ours) for name, plan in names.items()]

    def _search(self, name: str, target: Target, config: Config) -> Plan:
        space = SearchSpace(replace(config, algo=name))
        search = Search(space, self._profile, target, self._evaluator, Run(config, PROGRESS))
        return search.find(name, space.searchers[name]).result.plan

    def _in_int8(self, plan: Plan) -> Plan:
        evaluator = self._evaluator
        runs = trace_calls(evaluator.build(plan, None), evaluator.workload.batch(1, plan.image_size))
        kernels = evaluator.dense_engine.precisions()
        precisions: dict[str, Precision] = {name: "int8" for name in runs if "int8" in kernels.get(name, ())}
        return replace(plan, precisions=precisions)

    def _finetune(self, repaired: Candidate, search_seconds: float) -> tuple[Candidate, Spent]:
        if not self._seconds:
            return repaired, Spent(search_seconds, 0, 0)
        # The teacher's outputs are shared, and so on no method's clock.
        self._evaluator.teacher.targets({})
        started = time.monotonic()
        score, epochs = workloads.finetune(
            self._evaluator, repaired.model, repaired.plan, repaired.score, Pacer(self._seconds)
        )
        return replace(repaired, score=score), Spent(search_seconds, time.monotonic() - started, epochs)

    def _row(
        self, method: str, target: Target, candidate: Candidate, plan: Plan, spent: Spent, ours: Row | None
    ) -> Row:
        evaluator, test = self._evaluator, self._test
        engine = evaluator.engine(candidate.model, plan)
        logits = self._outputs(engine, plan)[0]
        score, timers = (
            test.score(logits),
            (evaluator.timer(evaluator.dense_engine), evaluator.timer(engine, plan.image_size)),
        )
        return Row(
            method,
            target,
            plan,
            time_side_by_side(timers, REPEATS).speedup(),
            100 * (1 - count_parameters(candidate.model) / self._profile.params),
            score.accuracy,
            score.agreement,
            _points_lost(test, logits),
            encode(replace(test, metric=None).score(logits).correct),
            spent,
            workloads.machine(self._config.device),
            _points_lost(replace(test, dense_logits=logits), self._answers(ours)) if ours else None,
        )

    def _answers(self, row: Row) -> Tensor:
        """Logits that are right where the row was. They give its top-1, and its F1 over two classes."""
        classes, is_wrong = self._test.dense_logits.shape[1], torch.from_numpy(~decode(row.correct))
        return functional.one_hot((self._test.labels + is_wrong) % classes, classes).float()

    def _outputs(self, engine: Engine, plan: Plan) -> tuple[Tensor, Tensor]:
        workload = self._evaluator.workload
        inputs, batch_size = workload.test.at(plan.image_size), workload.deployment.batch_size
        outputs, labels = run_over(engine, inputs, "cpu", PROGRESS, "Testing", batch_size)
        return CLASSIFICATION.canonical(outputs), labels


def _points_lost(reference: Reference, logits: Tensor) -> Estimate:
    if reference.metric:
        return reference.metric_drop(logits)
    return drop_interval(reference.score(reference.dense_logits).correct, reference.score(logits).correct)


def main() -> None:
    parser = workloads.parser(__doc__, choices=joint_workloads.CONFIGS)
    parser.add_argument("--speedup", type=float)
    parser.add_argument("--fewer-params", type=float, metavar="PERCENT")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--recovery-minutes", type=float, default=2)
    parser.add_argument("--latency", action="store_true", help="time 20 random plans against the profile")
    parser.add_argument(
        "--profile", type=Path, metavar="FILE", help="default: measured once, and kept in runs/"
    )
    parser.add_argument("--out", type=Path, default=workloads.RESULTS)
    flags = parser.parse_args()
    name, minutes = flags.workload, flags.recovery_minutes
    target, path = Target(flags.speedup, fewer_params=flags.fewer_params), flags.out / f"joint-{name}.json"
    if target == Target() and not flags.latency:
        parser.error("Give --speedup, --fewer-params or --latency.")
    terms = Comparison(
        name, minutes, flags.device, flags.batch_size or joint_workloads.CONFIGS[name].batch_size
    )
    record = read_json(path, Comparison) if path.exists() else terms
    if target != Target() and replace(record, rows=()) != terms:
        parser.error(f"{path} has another device, batch size or recovery time. Choose another --out.")

    @cache
    def bench() -> Bench:
        config, given = joint_workloads.configure(flags)
        evaluator = joint_workloads.open_evaluator(config, given)
        source = flags.profile or workloads.ROOT / "runs" / f"{name}-joint-profile.json"
        return Bench(evaluator, joint_workloads.cached_profile(source, evaluator, config), config, minutes)

    if flags.latency:
        errors = bench().latency_errors()
        print(
            f"Predicted latency: mean error {errors.mean():.1f}%, median {np.median(errors):.1f}%, "
            f"worst {errors.max():.1f}% of the measured time",
            flush=True,
        )
    if target == Target():
        return
    flags.out.mkdir(parents=True, exist_ok=True)
    for method in dict.fromkeys((OURS, *flags.methods)):
        if not record.find(method, target):
            workloads.check_same_machine(path, (each.machine for each in record.rows), flags.device)
            rows = bench().measure(method, target, record.find(OURS, target))
            write_json(path, record := replace(record, rows=(*record.rows, *rows)))
    print(*table(record, target), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
