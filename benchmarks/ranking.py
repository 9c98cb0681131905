"""Whether what the search measures ranks plans of one latency as their accuracy after finetuning does."""

from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from benchmarks import workloads
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.storage import read_json, write_json
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.sites.fit import build_problem
from vitprune.pruning.batches import run_over
from vitprune.pruning.trainer import TrainOptions

PLANS = 12


@dataclass(frozen=True)
class Measures:
    """Greater is better, so the errors are negated. Only the last is on the test images."""

    predicted_accuracy: float
    quick_repair_accuracy: float
    quick_repair_divergence: float
    quick_repair_logit_error: float
    full_repair_accuracy: float
    finetuned_selection_accuracy: float
    finetuned_test_accuracy: float


@dataclass(frozen=True)
class Row:
    plan: Plan
    measures: Measures


@dataclass(frozen=True)
class Ranking:
    speedup: float
    epochs: float
    rows: tuple[Row, ...] = ()


def measure(evaluator: Evaluator, profile: Profile, plan: Plan, epochs: float) -> Measures:
    predicted = float(build_problem(profile, Target()).predictor.accuracy(plan.mask(profile.layout.depth)))
    quick, repaired = evaluator.score(plan), evaluator.candidate(plan)
    assert quick is not None
    finetuned, _ = evaluator.train(repaired.model, plan, repaired.score, TrainOptions(epochs, validations=1))
    logits, labels = run_over(repaired.model, evaluator.workload.test, "cpu")
    tested = 100 * float((logits.argmax(dim=1) == labels).double().mean())
    return Measures(
        predicted,
        quick.accuracy,
        -quick.divergence,
        -quick.logit_error,
        repaired.score.accuracy,
        finetuned.accuracy,
        tested,
    )


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--speedup", type=float, default=1.5)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--out", type=Path, default=workloads.ROOT / "benchmarks" / "results")
    flags = parser.parse_args()
    path, fresh = flags.out / f"ranking-{flags.workload}.json", Ranking(flags.speedup, flags.epochs)
    ranking = read_json(path, Ranking) if path.exists() else fresh
    if replace(ranking, rows=()) != fresh:
        parser.error(f"{path} was measured with another --speedup or --epochs. Choose another --out.")
    if len(ranking.rows) < PLANS:
        flags.out.mkdir(parents=True, exist_ok=True)
        evaluator = workloads.open_evaluator(flags.workload, workloads.configure(flags))
        profile = workloads.cached_profile(flags.workload, evaluator)
        for plan in workloads.plans_near(profile, flags.speedup):
            if len(ranking.rows) < PLANS and plan not in {row.plan for row in ranking.rows}:
                row = Row(plan, measure(evaluator, profile, plan, flags.epochs))
                ranking = replace(ranking, rows=(*ranking.rows, row))
                write_json(path, ranking)

    columns = np.transpose([astuple(row.measures) for row in ranking.rows])
    for field, column in zip(fields(Measures), columns, strict=True):
        spearman = spearmanr(column, columns[-1]).statistic
        print(f"{field.name}: mean {column.mean():.2f}, Spearman with the last {spearman:.2f}")


if __name__ == "__main__":
    workloads.run(main)
