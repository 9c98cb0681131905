"""Verify: open what was written, score it on the test split, and time it beside the dense model."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from vitprune.core.errors import VitpruneError
from vitprune.core.intervals import drop_interval, speedup_interval
from vitprune.core.plan import Floats, Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Estimate, ModelFigures
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.outputs.run_folder import ONNX, WEIGHTS, RunFolder
from vitprune.pruning.score import Reference, Score, run_over
from vitprune.pruning.sizes import count_macs, count_parameters
from vitprune.runtimes import onnx
from vitprune.runtimes.runners import Runner, torch_runner
from vitprune.runtimes.timing import Repeats, time_side_by_side
from vitprune.stages.lab import Lab
from vitprune.stages.saved import read_model

VERDICT_REPEATS = Repeats(seconds=12, min_rounds=30)
# Relative to the greatest logit. Rounding stays far below this, and a wrong graph far above.
EXPORT_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Verdict:
    verified_file: str
    dense: ModelFigures
    pruned: ModelFigures
    speedup: Estimate
    drop_points: Estimate

    def meets(self, target: Target, plan: Plan) -> bool:
        return (
            (target.speedup is None or self.speedup.low >= target.speedup)
            and (target.max_drop is None or self.drop_points.measured <= target.max_drop)
            and target.budget in (None, len(plan.attention) + len(plan.gelu))
            and (target.max_size_mb is None or self.pruned.size_bytes <= target.max_size_mb * BYTES_PER_MB)
        )


def verify(folder: RunFolder, lab: Lab, progress: Progress) -> Verdict:
    workload, dense, images = lab.workload, lab.stopwatch.dense, lab.stopwatch.images
    deployment = workload.deployment
    model = read_model(folder.path).to(deployment.device)
    runners = {WEIGHTS: torch_runner(model), ONNX: onnx.open_session(folder.path / ONNX, deployment)}
    _check_export(runners, lab, folder)
    verified_file = ONNX if deployment.runtime == "onnx" else WEIGHTS
    pruned = runners[verified_file]

    test = Reference(*run_over(dense, workload.test, "cpu", progress, "Testing the dense model"))
    dense_score = test.score(test.dense_logits)
    pruned_score = test.score(run_over(pruned, workload.test, "cpu", progress, "Testing the pruned model")[0])
    dense_ms, pruned_ms = time_side_by_side(
        [dense, pruned], images, VERDICT_REPEATS, progress, "Timing both"
    ).T

    def figures(module: nn.Module, score: Score, times_ms: Floats, size_bytes: int) -> ModelFigures:
        median_ms, p95_ms = np.percentile(times_ms, [50, 95]).tolist()
        params, macs = count_parameters(module), count_macs(module, workload.input_size)
        return ModelFigures(score.accuracy, score.agreement, median_ms, p95_ms, params, macs, size_bytes)

    return Verdict(
        verified_file,
        dense=figures(workload.surgeon.dense, dense_score, dense_ms, workload.layout.size_bytes),
        pruned=figures(model, pruned_score, pruned_ms, (folder.path / WEIGHTS).stat().st_size),
        speedup=speedup_interval(dense_ms, pruned_ms),
        drop_points=drop_interval(dense_score.correct, pruned_score.correct),
    )


def _check_export(runners: dict[str, Runner], lab: Lab, folder: RunFolder) -> None:
    expected, exported = (runners[name](lab.stopwatch.images).cpu() for name in (WEIGHTS, ONNX))
    if not (exported - expected).abs().max() <= EXPORT_TOLERANCE * expected.abs().max():
        raise VitpruneError(
            f"{folder.path / ONNX} does not compute what {WEIGHTS} does. Use {WEIGHTS}, and report this."
        )
