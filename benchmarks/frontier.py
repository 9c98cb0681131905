"""Accuracy against measured speed-up, for vitprune and its peers. Run it again to continue."""

import math
import time
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxruntime.quantization import QuantType, quantize_dynamic

from benchmarks import peers, workloads
from benchmarks.frontier_record import OURS, Frontier, Point, Spent, encode, plot, table
from benchmarks.peers import Draft
from benchmarks.workloads import PROGRESS, machine
from vitprune.core.config import LEVERS, Config
from vitprune.core.intervals import speedup_interval
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.progress import NO_DEADLINE, Deadline
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.pruning.distil import DistilOptions
from vitprune.pruning.score import Reference, run_over
from vitprune.runtimes import onnx
from vitprune.runtimes.runners import Runner, open_runner, torch_runner
from vitprune.runtimes.timing import Repeats, time_side_by_side
from vitprune.stages.choose import choose
from vitprune.stages.search import Search

DEPTH_ONLY, PUBLISHED, INT8 = "ours, depth only", "published", "int8"
METHODS = (OURS, DEPTH_ONLY, PUBLISHED, *peers.PEERS, INT8)
REPEATS = Repeats(seconds=10, min_rounds=25)


class Bench:
    def __init__(self, name: str, config: Config, recovery_minutes: float) -> None:
        self._name, self._config, self._seconds = name, config, 60 * recovery_minutes
        self._lab = workloads.open_lab(name, config)
        # The teacher fits the head, and its outputs are shared, so they are on no method's clock.
        _ = self._lab.teacher.lessons, self._lab.teacher.stand_ins
        self._dense = torch_runner(self._lab.workload.surgeon.dense)
        self.test = Reference(*run_over(self._dense, self._lab.workload.test, "cpu", PROGRESS))

    def measure(self, method: str, target: float | None) -> list[Point]:
        surgeon = self._lab.workload.surgeon
        if target is None:
            dense = Draft("dead tokens only", surgeon.blank(Plan()))
            return [self._point(method, None, dense, Spent(0, 0, 0), quantized=True)]
        # A peer reads only the latency table, and the samples take ten times as long.
        read_profile = workloads.timed_profile if method in peers.PEERS else workloads.cached_profile
        profile, started = read_profile(self._name, self._lab), time.monotonic()
        draft, repair_seconds = self._draft(method, profile, target)
        found = time.monotonic() - repair_seconds
        epochs = self._recover(draft, Deadline(found + self._seconds))
        spent = Spent(found - started, time.monotonic() - found, epochs)
        points = [self._point(method, target, draft, spent)]
        if method == OURS:
            points.append(self._point(f"{OURS} + {INT8}", target, draft, spent, quantized=True))
        return points

    def _draft(self, method: str, profile: Profile, speedup: float) -> tuple[Draft, float]:
        """With the seconds of repair that it has had already."""
        if method in peers.PEERS:
            return peers.PEERS[method](self._lab, profile, speedup), 0.0
        config, target = (
            replace(self._config, levers=LEVERS if method == OURS else ("depth",)),
            Target(speedup),
        )
        if method == PUBLISHED:
            config = replace(config, algo="map", compare=())
        findings = Search(profile, target, config, self._lab, PROGRESS).run(NO_DEADLINE)
        if method == PUBLISHED:
            plan, surgeon = findings[0].result.plan, self._lab.workload.surgeon
            return Draft(str(plan), surgeon.cut(plan, surgeon.identity_stand_ins())), 0.0
        best = choose(findings, target, self._lab.teacher).candidate
        assert best is not None
        return Draft(str(best.plan), best.model, best.plan.image_size), best.repair_seconds

    def _recover(self, draft: Draft, deadline: Deadline) -> float:
        """Returns the epochs that the time was enough for."""
        teacher = self._lab.teacher
        if draft.needs_head:
            peers.refit_head(self._lab, draft)
        if not self._seconds:
            return 0.0
        before = teacher.score(draft.model, draft.image_size)
        return teacher.train(draft.model, draft.image_size, before, DistilOptions(math.inf, deadline)).epochs

    def _point(
        self, method: str, target: float | None, draft: Draft, spent: Spent, quantized: bool = False
    ) -> Point:
        workload, stopwatch = self._lab.workload, self._lab.stopwatch
        dense = self._dense_on_onnx if quantized else self._dense
        runner = self._int8(draft) if quantized else torch_runner(draft.model)
        # Dynamic int8 scales each batch by its own range, so accuracy is measured at the deployed size.
        images, batch_size = workload.test.at(draft.image_size), workload.deployment.batch_size
        score = self.test.score(run_over(runner, images, "cpu", PROGRESS, f"Testing {method}", batch_size)[0])
        calls = [stopwatch.bind(dense), stopwatch.bind(runner, draft.image_size)]
        speedup = speedup_interval(*time_side_by_side(calls, REPEATS).T)
        runtime, correct = "onnx" if quantized else "torch", encode(score.correct)
        where = machine(workload.deployment.device)
        return Point(
            method, draft.description, runtime, speedup, correct, score.agreement, spent, where, target
        )

    @cached_property
    def _dense_on_onnx(self) -> Runner:
        workload = self._lab.workload
        return open_runner(
            workload.surgeon.dense, replace(workload.deployment, runtime="onnx"), workload.input_size
        )

    def _int8(self, draft: Draft) -> Runner:
        workload = self._lab.workload
        with TemporaryDirectory() as folder:
            floats, integers = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            onnx.export(draft.model, workload.card.preprocessing.at(draft.image_size).input_size, floats)
            # Seven-bit weights keep the products from saturating on a CPU without VNNI.
            quantize_dynamic(
                floats, integers, ["MatMul"], per_channel=True, reduce_range=True, weight_type=QuantType.QInt8
            )
            return onnx.open_session(integers, workload.deployment)


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--speedups", type=float, nargs="+", default=[1.3, 1.6, 2.0])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--recovery-minutes", type=float, help="default: 10 for W1, and no finetuning for W2")
    parser.add_argument("--out", type=Path, default=workloads.ROOT / "benchmarks" / "results")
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
            points, test = bench().measure(method, target), bench().test
            dense_correct = encode(test.score(test.dense_logits).correct)
            frontier = replace(frontier, dense_correct=dense_correct, points=(*frontier.points, *points))
            write_json(path, frontier)
    plot(frontier, path.with_suffix(".png"))
    print(table(frontier))


if __name__ == "__main__":
    workloads.run(main)
