"""JointCompress-v0 against its baselines and ablations, at one target. Run it again to continue."""

import math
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
from vitprune.core.config import Config
from vitprune.core.intervals import speedup_interval
from vitprune.core.joint import JointProfile
from vitprune.core.plan import Plan, Precision
from vitprune.core.progress import NO_DEADLINE, Deadline
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.predictor.joint.problem import JointProblem
from vitprune.pruning import metrics
from vitprune.pruning.distil import DistilOptions
from vitprune.pruning.score import Reference, run_over
from vitprune.pruning.sizes import count_parameters
from vitprune.pruning.width.layers import as_logits
from vitprune.runtimes.runners import Runner
from vitprune.runtimes.timing import Repeats
from vitprune.stages.joint.lab import JointLab
from vitprune.stages.joint.profile import random_choices
from vitprune.stages.joint.search import JointSearch
from vitprune.stages.recovery import Candidate

OURS, DENSE, INT8, SEQUENTIAL = "ppo", "dense", "int8", "sequential"
METHODS = (OURS, DENSE, INT8, "amc", "haq", "decore", "uniform", "dqn", SEQUENTIAL)
REPEATS = Repeats(seconds=5, min_rounds=25)
# The profile draws its own plans from the run's seed, which is 0.
LATENCY_PLANS, LATENCY_SEED = 20, 1


class Bench:
    """Every searcher has the same profile, real evaluations, repair and minutes of finetuning."""

    def __init__(self, lab: JointLab, profile: JointProfile, config: Config, recovery_minutes: float) -> None:
        self._lab, self._profile, self._config, self._seconds = lab, profile, config, 60 * recovery_minutes
        self._test = Reference(*self._outputs(lab.dense_runner, Plan()))

    def measure(self, method: str, target: Target, ours: Row | None) -> list[Row]:
        if method == SEQUENTIAL:
            return self._ablations(target, ours)
        started = time.monotonic()
        if method in (DENSE, INT8):
            dense = Candidate(Plan(), self._lab.workload.dense, self._lab.teacher.dense_score, 0.0)
            plan = self._in_int8(Plan()) if method == INT8 else Plan()
            return [self._row(method, target, dense, plan, Spent(0, 0, 0), ours)]
        plan = self._search(method, target, self._config)
        searched = time.monotonic() - started
        candidate, spent = self._finetune(self._lab.teacher.repair(plan), searched)
        return [self._row(method, target, candidate, plan, spent, ours)]

    def latency_errors(self) -> np.ndarray:
        """In percent of the measured time, for plans that the profile has not seen."""
        problem, rng = JointProblem.of(self._profile, Target()), np.random.default_rng(LATENCY_SEED)
        errors = []
        for _ in PROGRESS.track("Timing random plans", range(LATENCY_PLANS)):
            choices = random_choices(problem.space, rng)
            speedup = self._lab.trial(problem.space.plan(choices), scored=False).speedup
            errors.append(100 * abs(problem.outcome(choices).shares[0] * speedup - 1))
        return np.array(errors)

    def _ablations(self, target: Target, ours: Row | None) -> list[Row]:
        """One model, step by step. Its widths are chosen in float, for the speed-up that int8 leaves over."""
        started, from_int8 = time.monotonic(), max(self._lab.trial(self._in_int8(Plan())).speedup or 1, 1)
        aim = replace(target, speedup=target.speedup and max(target.speedup / from_int8, 1.0))
        narrow = self._search(OURS, aim, replace(self._config, levers=("depth", "width")))
        both, spent = self._in_int8(narrow), Spent(time.monotonic() - started, 0, 0)
        candidate = self._lab.teacher.repair(narrow)
        names = {"pruning": narrow, "pruning + int8": both}
        rows = [self._row(name, target, candidate, plan, spent, ours) for name, plan in names.items()]
        candidate, spent = self._finetune(candidate, spent.search_seconds)
        names = {"pruning + distillation": narrow, SEQUENTIAL: both}
        return rows + [self._row(name, target, candidate, plan, spent, ours) for name, plan in names.items()]

    def _search(self, name: str, target: Target, config: Config) -> Plan:
        return (
            JointSearch(self._profile, target, config, self._lab, PROGRESS)
            .find(name, NO_DEADLINE)
            .result.plan
        )

    def _in_int8(self, plan: Plan) -> Plan:
        runs, kernels = self._lab.cutter.calls(plan), self._lab.kernels
        precisions: dict[str, Precision] = {name: "int8" for name in runs if "int8" in kernels[name]}
        return replace(plan, precisions=precisions)

    def _finetune(self, repaired: Candidate, search_seconds: float) -> tuple[Candidate, Spent]:
        if not self._seconds:
            return repaired, Spent(search_seconds, 0, 0)
        teacher = self._lab.teacher
        teacher.prepare()
        started = time.monotonic()
        trained = teacher.finetune(repaired, DistilOptions(math.inf, Deadline(started + self._seconds)))
        assert trained.recovery
        return trained, Spent(search_seconds, time.monotonic() - started, trained.recovery.epochs)

    def _row(
        self, method: str, target: Target, candidate: Candidate, plan: Plan, spent: Spent, ours: Row | None
    ) -> Row:
        lab, test, metric = self._lab, self._test, self._lab.workload.metric
        runner = lab.deployed(candidate.model, plan)
        logits = self._outputs(runner, plan)[0]
        score, own = metrics.score(test, logits, metric), Reference(logits, test.labels)
        return Row(
            method,
            target,
            plan,
            speedup_interval(*lab.time(runner, plan, REPEATS)),
            100 * (1 - count_parameters(candidate.model) / self._profile.params),
            score.accuracy,
            score.agreement,
            metrics.points_lost(test, logits, metric),
            encode(test.score(logits).correct),
            spent,
            workloads.machine(self._config.device),
            metrics.points_lost(own, self._answers(ours), metric) if ours else None,
        )

    def _answers(self, row: Row) -> Tensor:
        """Logits that are right where the row was. They give its top-1, and its F1 over two classes."""
        classes, is_wrong = self._test.dense_logits.shape[1], torch.from_numpy(~decode(row.correct))
        return functional.one_hot((self._test.labels + is_wrong) % classes, classes).float()

    def _outputs(self, runner: Runner, plan: Plan) -> tuple[Tensor, Tensor]:
        workload = self._lab.workload
        inputs, batch_size = workload.test.at(plan.image_size), workload.deployment.batch_size
        outputs, labels = run_over(runner, inputs, "cpu", PROGRESS, "Testing", batch_size)
        return as_logits(outputs), labels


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
    parser.add_argument("--out", type=Path, default=workloads.ROOT / "benchmarks" / "results")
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
        lab = joint_workloads.open_lab(config, given)
        source = flags.profile or workloads.ROOT / "runs" / f"{name}-joint-profile.json"
        return Bench(lab, joint_workloads.cached_profile(source, lab, config), config, minutes)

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
            rows = bench().measure(method, target, record.find(OURS, target))
            write_json(path, record := replace(record, rows=(*record.rows, *rows)))
    print(table(record, target))


if __name__ == "__main__":
    workloads.run(main)
