"""Checks a run's timing against tools that run each file alone, in a process of its own.

A fixed plan goes through `vitprune optimize` on each runtime. Its file and the best baseline's are then
timed in turns by `benchmarks/alone.py`, and on OpenVINO by `benchmark_app` too. The run's `predict.py` also
times its own file. A shared machine drifts from minute to minute, so vitprune's timing also takes its turns.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import workloads
from vitprune import pipeline
from vitprune.core.config import Config
from vitprune.core.deployment import PRECISION_HINTS, Deployment
from vitprune.core.intervals import speedup_interval
from vitprune.core.progress import SILENT
from vitprune.core.result import Estimate
from vitprune.core.storage import write_json
from vitprune.evaluator.conversions import conversions
from vitprune.loading.load import load
from vitprune.report.wording import RUNTIME_NAMES
from vitprune.runtimes.base import open_runtime, runtime_for
from vitprune.runtimes.timing import Repeats, time_side_by_side

WORKLOAD = "dinov2-caltech101"
PLAN = workloads.ROOT / "benchmarks" / "plans" / f"{WORKLOAD}-2x.json"
RESULT = workloads.RESULTS / "served.json"
RUNTIMES = ("openvino", "onnx")
SECONDS = 2
VERDICT, IN_TURNS = "The run's verdict", "vitprune's timing, in turns"
# benchmark_app, without the report of each start that OpenVINO would send to its makers.
BENCHMARK_APP = (
    "import sys; sys.modules['openvino_telemetry'] = None; "
    "from openvino.tools.benchmark.main import main; main()"
)


@dataclass(frozen=True)
class Check:
    """One runtime's figures: the run's own, and those of each tool by its name.

    Attributes:
        speedups: Of the delivered file over the best baseline's.
        latencies_ms: Of the delivered file.
    """

    runtime: str
    baseline: str
    speedups: dict[str, Estimate]
    latencies_ms: dict[str, float]


@dataclass(frozen=True)
class Record:
    machine: str
    alternations: int
    checks: tuple[Check, ...]


def measure(runtime: str, data_root: Path, alternations: int, folder: Path) -> Check:
    flags = {"optimize": True, "plan": PLAN, "epochs": 0, "runtime": runtime, "out": folder / "run"}
    config = workloads.with_flags(WORKLOAD, data_root, flags)
    result = pipeline.run(config, workloads.PROGRESS)
    assert result.speedup_over_best and result.pruned and result.best_baseline and result.verified_file
    baseline = _save_baseline(config, result.best_baseline, folder)
    files = baseline, (folder / "run" / result.verified_file, result.deployment)
    commands = {"alone.py": [_alone(*each) for each in files]}
    if runtime == "openvino":
        commands["benchmark_app"] = [_benchmark_app(*each) for each in files]
    commands["predict.py"] = [[str(folder / "run" / "predict.py"), "--benchmark"]]
    times_ms: dict[str, list[list[float]]] = {tool: [] for tool in (IN_TURNS, *commands)}
    image = load(config).batch(1)
    timers = [runtime_for(each).open(file.parent, torch.nn.Identity).timer(image) for file, each in files]
    for turn in workloads.PROGRESS.track("Timing each file alone", range(alternations)):
        order = -1 if turn % 2 else 1
        timing = time_side_by_side(timers, Repeats(2 * SECONDS))
        times_ms[IN_TURNS].append([timing.latency_ms(0, beside=1), timing.latency_ms(1)])
        for tool, each in commands.items():
            times_ms[tool].append(list(map(_median_ms, each[::order]))[::order])
    tools = {tool: np.array(each) for tool, each in times_ms.items()}
    speedups = {tool: speedup_interval(*each.T) for tool, each in tools.items() if each.shape[1] == 2}
    latencies_ms = {tool: float(np.median(each[:, -1])) for tool, each in tools.items()}
    return Check(
        runtime,
        result.best_baseline,
        {VERDICT: result.speedup_over_best} | speedups,
        {VERDICT: result.pruned.latency_ms} | latencies_ms,
    )


def _save_baseline(config: Config, name: str, folder: Path) -> tuple[Path, Deployment]:
    """Builds a baseline again, since a run keeps no file of it."""
    conversion = next(each for each in conversions(config, open_runtime(config), SILENT) if each.name == name)
    conversion.build(load(config))[0].save(folder / conversion.runtime.file, {})
    return folder / conversion.runtime.file, conversion.runtime.deployment


def _alone(file: Path, deployment: Deployment) -> list[str]:
    settings = deployment.threads, PRECISION_HINTS[deployment.dtype], SECONDS
    return [str(Path(__file__).with_name("alone.py")), str(file), *map(str, settings)]


def _benchmark_app(file: Path, deployment: Deployment) -> list[str]:
    flags = f"-hint none -nstreams 1 -t {SECONDS} -nthreads {deployment.threads} -ip f32"
    return [
        "-c",
        BENCHMARK_APP,
        "-m",
        str(file),
        *flags.split(),
        "-infer_precision",
        PRECISION_HINTS[deployment.dtype],
    ]


def _median_ms(arguments: list[str]) -> float:
    printed = subprocess.check_output([sys.executable, *arguments], text=True)
    figure, unit = re.findall(r"(?i)median:? +([\d.]+) (ms|us)", printed)[0]
    return float(figure) / (1000 if unit == "us" else 1)


def table(record: Record) -> Iterator[str]:
    yield from ("| Runtime | Timed by | Speed-up over int8 | Latency |", "|---" * 4 + "|")
    for check in record.checks:
        for tool, latency_ms in check.latencies_ms.items():
            speedup = workloads.speedup_text(check.speedups[tool]) if tool in check.speedups else ""
            yield f"| {RUNTIME_NAMES[check.runtime]} | {tool} | {speedup} | {latency_ms:.2f} ms |"
    yield f"\nMeasured on {record.machine}, over {record.alternations} alternations."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workloads.add_data_root(parser)
    parser.add_argument("--alternations", type=int, default=20)
    parser.add_argument("--out", type=Path, default=RESULT)
    flags, checks = parser.parse_args(), []
    for runtime in RUNTIMES:
        with TemporaryDirectory() as folder:
            checks.append(measure(runtime, flags.data_root, flags.alternations, Path(folder)))
    write_json(flags.out, record := Record(workloads.machine("cpu"), flags.alternations, tuple(checks)))
    print(*table(record), sep="\n")


if __name__ == "__main__":
    workloads.run(main)
