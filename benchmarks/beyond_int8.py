"""Whole runs of `vitprune optimize` against the best free baseline. Run it again to continue."""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks import workloads
from vitprune import pipeline
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.result import Result
from vitprune.core.storage import read_json, write_json
from vitprune.workload import Objects

MODEL_FLAGS = ("model", "checkpoint", "model_kwargs", "img_size", "crop_pct", "data", "num_threads")
OVER_BEST: dict[str, Any] = {"optimize": True, "relative_to": "best"}
SEEDS, SEED_MINUTES = range(3), 8
# A plan for W4 that needs no search: a smaller image, half of each FFN but the last, and int8.
WRITTEN = Plan(
    image_size=98,
    widths={f"blocks.{block}.mlp.fc1": 768 for block in range(11)},
    importance="obs",
    linear_precision="int8",
)


@dataclass(frozen=True)
class Case:
    """A run's workload and flags. It may take a `plan`, or aim at the speed of the case `as_fast_as`."""

    workload: str
    flags: dict[str, Any]
    plan: Plan | None = None
    as_fast_as: str | None = None


CASES = {
    "1.5x": Case("W4", OVER_BEST | {"speedup": 1.5}),
    "2x": Case("W4", OVER_BEST | {"speedup": 2}),
    "3x": Case("W4", OVER_BEST | {"speedup": 3}),
    "2x-long": Case("W4", OVER_BEST | {"speedup": 2, "time_limit": 120}),
    "fixed-size": Case("W4", OVER_BEST | {"speedup": 1.5, "levers": ("depth", "width", "bits", "tokens")}),
    "max-drop": Case("W4", {"optimize": True}),
    # `optimize` would deliver the int8 baseline, which meets this target.
    "depth": Case("W4", {"speedup": 1.5, "batch_size": 1, "time_limit": 30}),
    "vit-base": Case("W2", OVER_BEST | {"speedup": 1.5, "time_limit": 60, "data": Path("imagenet.csv")}),
}
for seed in SEEDS:
    timed = OVER_BEST | {"seed": seed, "time_limit": SEED_MINUTES}
    CASES[f"written-{seed}"] = Case("W4", timed, plan=WRITTEN)
    CASES[f"searched-{seed}"] = Case("W4", timed, as_fast_as=f"written-{seed}")


@dataclass(frozen=True)
class Record:
    machine: str
    result: Result

    @classmethod
    def of(cls, result: Result) -> "Record":
        """Without the fields that name local files."""
        portable = replace(result, folder=None, notes=(), next_command=None, files=None)
        return cls(workloads.machine(result.deployment.device), portable)


def measure(name: str, data_root: Path, results: Path) -> Record:
    """The case's stored record, after the run that it may still need."""
    case, path = CASES[name], results / f"{name}.json"
    if path.exists():
        return read_json(path, Record)
    reference, out = workloads.WORKLOADS[case.workload].config, workloads.ROOT / "runs" / f"beyond-{name}"
    flags = {each: getattr(reference, each) for each in MODEL_FLAGS} | case.flags
    if case.as_fast_as:
        speedup = measure(case.as_fast_as, data_root, results).result.speedup_over_best
        assert speedup
        flags["speedup"] = speedup.measured
    if case.plan:
        out.parent.mkdir(exist_ok=True)
        flags["plan"] = out.with_name(f"{out.name}.json")
        write_json(flags["plan"], case.plan)
    config = workloads.under(data_root, Config.of(flags | {"out": out, "resume": out.exists()}))
    given = Objects(dataset=workloads.splits(case.workload, config))
    write_json(path, record := Record.of(pipeline.run(config, workloads.PROGRESS, given)))
    return record


def row(name: str, record: Record) -> str:
    result = record.result
    speedup, drop = result.speedup_over_best or result.speedup, result.drop_points
    assert speedup and drop and result.dense and result.pruned
    cells = [
        name,
        f"{result.plan}, by {result.found_by}",
        workloads.speedup_text(speedup),
        f"`{result.best_baseline or result.deployment.runtime + '-float32'}`",
        f"{result.dense.accuracy:.1f}, {result.pruned.accuracy:.1f}",
        f"{drop.measured:z.1f} ({drop.low:z.1f} to {drop.high:z.1f})",
        f"{result.seconds.total / 60:.1f}",
        f"{result.seconds.compress / result.seconds.total:.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    workloads.add_data_root(parser)
    parser.add_argument("--out", type=Path, default=workloads.ROOT / "benchmarks/results/beyond-int8")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    records = {name: measure(name, flags.data_root, flags.out) for name in flags.cases}
    print(f"Measured on {' and '.join(sorted({each.machine for each in records.values()}))}.\n")
    print("| Case | Plan | Speed-up | Over | Top-1 | Points lost | Minutes | Finetuning |")
    print("|---" * 8 + "|")
    print(*map(row, records, records.values()), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
