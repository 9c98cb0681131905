"""Whole runs of `vitprune optimize` against the best free baseline. Run it again to continue."""

import argparse
import resource
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import served, workloads
from vitprune import pipeline
from vitprune.core.config import Config
from vitprune.core.plan import Plan
from vitprune.core.result import Result
from vitprune.core.storage import read_json, write_json
from vitprune.workload import Objects

OVER_BEST: dict[str, Any] = {"optimize": True, "relative_to": "best"}
RESULTS = workloads.RESULTS / "beyond-int8"


@dataclass(frozen=True)
class Case:
    """A run's flags and its workload, without which it is the demo. `model` and `variant` are its titles."""

    model: str
    workload: str | None
    flags: dict[str, Any]
    variant: str = ""


STEEL = partial(Case, "DINOv2-small on steel defects", "dinov2-steel")
CALTECH = partial(Case, "DINOv2-small on Caltech-101", "dinov2-caltech101")
VIT_BASE = partial(Case, "ViT-B on ImageNet, without labels", "vit-base-imagenet")
# A limit that is wide enough for the step that reaches the speed to be delivered, and so to be tested.
AT_SPEED = OVER_BEST | {"max_drop": 10}
STUDENT, FALLBACK = {"student": "timm/resnet18.a1_in1k"}, {"fallback": True}
CASES = {
    "steel-dinov2": STEEL(OVER_BEST | {"time_limit": 10}),
    "steel-student": STEEL(OVER_BEST | STUDENT | {"time_limit": 12}, "with a student"),
    "steel-resnet": Case("ResNet-18 on steel defects", "resnet18-steel", OVER_BEST | {"time_limit": 5}),
    "caltech": CALTECH(AT_SPEED | {"speedup": 2.5, "time_limit": 8}),
    "caltech-student": CALTECH(AT_SPEED | STUDENT | {"speedup": 4, "time_limit": 12}, "with a student"),
    "caltech-fallback": CALTECH(
        OVER_BEST | STUDENT | FALLBACK | {"time_limit": 12}, "with a student and a fallback"
    ),
    "vit-base": VIT_BASE(AT_SPEED | {"speedup": 1.4, "time_limit": 8}),
    "vit-base-fallback": VIT_BASE(OVER_BEST | FALLBACK, "with a fallback"),
    "digits": Case("DINOv2-small on the digits", None, {}, "by `make run`"),
}


@dataclass(frozen=True)
class Record:
    """A run's result and its machine.

    Attributes:
        peak_gb: The most memory that its process has held.
        speedup_alone: Its speed-up over the best baseline, as `alone.py` times both files.
    """

    machine: str
    result: Result
    peak_gb: float | None = None
    speedup_alone: float | None = None

    @classmethod
    def of(cls, result: Result) -> "Record":
        """Without the fields that name local files."""
        portable = replace(result, folder=None, notes=(), next_command=None, files=None)
        return cls(workloads.machine(result.deployment.device), portable, peak_gb())


def peak_gb() -> float:
    """Returns the most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def measure(name: str, data_root: Path, results: Path) -> Record:
    """The case's stored record, after the run that it may still need."""
    if (path := results / f"{name}.json").exists():
        return read_json(path, Record)
    results.mkdir(parents=True, exist_ok=True)
    config, given = inputs(name, data_root)
    write_json(path, record := Record.of(result := pipeline.run(config, workloads.PROGRESS, given)))
    write_json(path, record := replace(record, speedup_alone=served.speedup_alone(result, config, given)))
    return record


def folder(name: str) -> Path:
    return workloads.ROOT / "runs" / f"beyond-{name}"


def inputs(name: str, data_root: Path) -> tuple[Config, Objects]:
    workload, out = CASES[name].workload, folder(name)
    flags: dict[str, Any] = CASES[name].flags | {"out": out, "resume": out.exists()}
    if workload is None:
        return Config.of(flags), Objects()
    config = workloads.with_flags(workload, data_root, flags)
    return config, Objects(dataset=workloads.splits(workload, config))


def table(records: Mapping[str, Record]) -> Iterator[str]:
    yield "| Case | Plan | Speed-up | Alone | Over | Top-1 | Points lost | Minutes | Finetuning | GB |"
    yield "|---" * 10 + "|"
    for name, record in records.items():
        result = record.result
        speedup, drop = result.speedup_over_best or result.speedup, result.drop_points
        assert speedup and drop and result.dense and result.pruned
        cells = [
            f"`{name}`",
            f"{'student, ' * bool(result.student)}{changes(result.plan)} ({result.found_by})",
            workloads.speedup_text(speedup),
            f"{record.speedup_alone:.2f}x" if record.speedup_alone else "",
            f"`{result.best_baseline or result.deployment.runtime + '-float32'}`",
            f"{result.dense.accuracy:.1f}, {result.pruned.accuracy:.1f}",
            f"{drop.measured:z.1f} ({drop.low:z.1f} to {drop.high:z.1f})",
            f"{result.seconds.total / 60:.1f}" + (f" of {result.time_limit:g}" if result.time_limit else ""),
            f"{result.seconds.finetune / result.seconds.total:.0%}" if result.seconds.finetune else "",
            f"{record.peak_gb:.1f}" if record.peak_gb else "",
        ]
        yield f"| {' | '.join(cells)} |"
    yield f"\nMeasured on {' and '.join(sorted({each.machine for each in records.values()}))}."


def changes(plan: Plan | None) -> str:
    assert plan
    counts = {
        "px": plan.image_size,
        "tokens": sum(plan.merge or ()),
        "sites": len(plan.attention) + len(plan.gelu),
        "groups": len(plan.widths or {}),
    }
    return ", ".join(f"{count} {unit}" for unit, count in counts.items() if count) or "no change"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    workloads.add_data_root(parser)
    parser.add_argument("--out", type=Path, default=RESULTS)
    flags = parser.parse_args()
    # Each of several cases runs in a process of its own, so that its peak of memory is its own too.
    for name in flags.cases if len(flags.cases) > 1 else ():
        if not (flags.out / f"{name}.json").exists():
            own = ["--cases", name, "--data-root", flags.data_root, "--out", flags.out]
            if status := subprocess.call([sys.executable, "-m", "benchmarks.beyond_int8", *own]):
                sys.exit(status)
    records = {name: measure(name, flags.data_root, flags.out) for name in flags.cases}
    print("Measured:\n", *table(records), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
