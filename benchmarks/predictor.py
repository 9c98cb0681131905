"""How well the predictor, and MAP alone, rank unseen plans of one latency. Run it again to continue."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks import workloads
from vitprune.core.profile import Profile, Sample
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.sites.fit import build_problem


@dataclass(frozen=True)
class HeldOut:
    """The predictor is fitted to the profile alone."""

    speedup: float
    profile: Profile
    samples: tuple[Sample, ...] = ()


def report(held_out: HeldOut) -> str:
    problem, samples = build_problem(held_out.profile, Target()), held_out.samples
    masks = np.array([sample.plan.mask(problem.costs.depth) for sample in samples])
    measures = {
        "logit error": [-sample.error for sample in samples],
        "divergence": [-(sample.divergence or 0) for sample in samples],
        "accuracy": [sample.accuracy for sample in samples],
    }
    lines = [f"Spearman over {len(samples)} unseen plans near a predicted {held_out.speedup:g}x:"]
    for name, measured in measures.items():
        ours, alone = (
            spearmanr(each.accuracy(masks), measured).statistic
            for each in (problem.predictor, problem.count_predictor)
        )
        lines.append(f"  with the measured {name}: {ours:.2f}, and MAP alone {alone:.2f}")
    return "\n".join(lines)


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--speedup", type=float, default=1.5)
    parser.add_argument("--plans", type=int, default=40)
    parser.add_argument("--work-threads", type=int, help="once the profile is measured, to share the cores")
    parser.add_argument("--out", type=Path, default=workloads.ROOT / "benchmarks" / "results")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)

    @cache
    def evaluator() -> Evaluator:
        return workloads.open_evaluator(flags.workload, workloads.configure(flags), flags.work_threads)

    path = flags.out / f"predictor-{flags.workload}-{flags.speedup:g}x.json"
    if not path.exists():
        write_json(path, HeldOut(flags.speedup, workloads.cached_profile(flags.workload, evaluator())))
    held_out = read_json(path, HeldOut)
    profile = held_out.profile
    seen = {sample.plan for sample in profile.samples}
    unseen = [plan for plan in workloads.plans_near(profile, flags.speedup) if plan not in seen]
    for plan in workloads.PROGRESS.track("Measuring plans", unseen[len(held_out.samples) : flags.plans]):
        held_out = HeldOut(flags.speedup, profile, (*held_out.samples, evaluator().sample(plan, "search")))
        write_json(path, held_out)
    print(report(held_out))


if __name__ == "__main__":
    workloads.run(main)
