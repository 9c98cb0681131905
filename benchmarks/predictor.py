"""How well the predictor, and MAP alone, rank unseen plans of one latency. Run it again to continue."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks import workloads
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile, Sample
from vitprune.core.storage import read_json, write_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.lattice import fit_surface
from vitprune.predictor.probes import random_site_plans
from vitprune.predictor.problem import Problem

BAND = 0.025


@dataclass(frozen=True)
class HeldOut:
    """The predictor is fitted to the profile alone."""

    speedup: float
    profile: Profile
    samples: tuple[Sample, ...] = ()


def table(held_out: HeldOut) -> Iterator[str]:
    problem, samples = Problem.of(held_out.profile), held_out.samples
    shapes = problem.units.shapes_of([sample.plan for sample in samples])
    measures = {
        "Logit error": [-sample.error for sample in samples],
        "Divergence": [-(sample.divergence or 0) for sample in samples],
        "Accuracy": [sample.accuracy for sample in samples],
    }
    yield from (f"| Spearman on {len(samples)} plans | {' | '.join(measures)} |", "|---" * 4 + "|")
    for name, predictor in {
        "The predictor": problem.accuracy_model,
        "MAP alone": fit_surface(held_out.profile),
    }.items():
        cells = (
            f"{spearmanr(-predictor.squared_error(shapes), each).statistic:.2f}" for each in measures.values()
        )
        yield f"| {name} | {' | '.join(cells)} |"


def plans_near(profile: Profile, speedup: float) -> list[Plan]:
    """Random plans that are all predicted to lie within 5% of each other's latency."""
    model = Problem.of(profile).latency_model
    plans = dict.fromkeys(random_site_plans(profile.depth, 2_000, np.random.default_rng(0)))
    return [plan for plan in plans if abs(model.speedup(plan) / speedup - 1) <= BAND]


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--speedup", type=float, default=1.5)
    parser.add_argument("--plans", type=int, default=90)
    parser.add_argument("--work-threads", type=int, help="once the profile is measured, to share the cores")
    parser.add_argument("--out", type=Path, default=workloads.ROOT / "runs")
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
    unseen = [plan for plan in plans_near(profile, flags.speedup) if plan not in seen]
    for plan in workloads.PROGRESS.track("Measuring plans", unseen[len(held_out.samples) : flags.plans]):
        held_out = HeldOut(flags.speedup, profile, (*held_out.samples, evaluator().sample(plan, "search")))
        write_json(path, held_out)
    print(*table(held_out), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
