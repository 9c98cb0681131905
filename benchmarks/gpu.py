"""Every path that needs a GPU, in under 8 minutes and with no download. Each part may fail by itself."""

import argparse
import multiprocessing
import shutil
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import timm
import torch
from safetensors.torch import save_file

from benchmarks import workloads
from benchmarks.beyond_int8 import Record
from vitprune import pipeline
from vitprune.core.card import Preprocessing
from vitprune.core.config import JOINT_ENV, OPTIMIZE_SEARCH, Config
from vitprune.core.errors import VitpruneError, first_line
from vitprune.core.plan import Plan
from vitprune.core.result import Estimate, Result
from vitprune.core.scratch import scratch_folder
from vitprune.core.stopwatch import Stopwatch
from vitprune.core.storage import read_json, write_json
from vitprune.data.datasets import read_digits
from vitprune.models import demo
from vitprune.models.architecture import PLAIN_VIT, input_size
from vitprune.models.source_model import SourceModel
from vitprune.pacer import Pacer
from vitprune.pruning.pruner import Pruner
from vitprune.report.summary import print_result
from vitprune.runtimes.base import open_runtime, runtime_for
from vitprune.runtimes.devices import half_precision
from vitprune.runtimes.timing import Repeats, time_side_by_side
from vitprune.store.run_folder import PROFILE

# The time of all the parts, which leaves some for the imports, and the most that one may take of it.
TOTAL_SECONDS, PART_SECONDS = 455, 160
SIDE, MEAN, STD = 32, (0.3,) * 3, (0.35,) * 3
LEARNING_RATE = 3e-4
# BoundaryDPT reports 1.58x for this plan of DeiT-B.
PUBLISHED_MODEL = "deit_base_patch16_224"
PUBLISHED_PLAN = Plan(attention=(0, 3, 7, 8, 11), gelu=(2, 7, 8, 10, 11))
JOINT = {"env": JOINT_ENV, "runtime": "torch", **OPTIMIZE_SEARCH}


@dataclass(frozen=True)
class Scale:
    """The sizes of a benchmark.

    Attributes:
        models: timm's name and arguments for the transformer and for the CNN.
        epochs: Those of their training on the digits.
        flags: What every run gets.
        published: timm's arguments for DeiT-B, whose plan is timed on `runtimes` at `batch_sizes`.
    """

    models: dict[str, tuple[str, dict[str, Any]]]
    epochs: int
    flags: dict[str, Any]
    published: dict[str, Any]
    runtimes: tuple[str, ...]
    batch_sizes: tuple[int, ...]


# Both models are wide enough to be trained in bfloat16, and the transformer has enough patches to merge.
VIT = {"img_size": SIDE, "patch_size": 4, "embed_dim": 256, "depth": 8, "num_heads": 4}
FULL = Scale(
    {"vit": (PLAIN_VIT, VIT), "cnn": ("resnet18", {})},
    epochs=10,
    flags={"batch_size": 256, "time_limit": 0.5},
    published={},
    runtimes=("torch", "compile"),
    batch_sizes=(1, 256),
)
TINY_VIT = {"img_size": SIDE, "patch_size": 8, "embed_dim": 24, "num_heads": 2}
SMALL = Scale(
    {"vit": (PLAIN_VIT, TINY_VIT | {"depth": 2}), "cnn": ("test_resnet", {})},
    epochs=1,
    flags={"batch_size": 16, "time_limit": 0.02, "num_threads": 1, "skip_accuracy_check": True},
    published=TINY_VIT,
    runtimes=("torch",),
    batch_sizes=(1,),
)


@dataclass(frozen=True)
class Part:
    """What one part measured: a run's `result`, or `speedups` over the dense model by deployment."""

    seconds: float = 0.0
    failure: str | None = None
    result: Result | None = None
    speedups: dict[str, Estimate] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """The result file."""

    machine: str
    torch: str
    parts: dict[str, Part]


@dataclass(frozen=True)
class Bench:
    """The parts of the benchmark, which share the models and the runs in `folder`."""

    device: str
    scale: Scale
    folder: Path

    def train_models(self) -> Part:
        digits = read_digits()
        for kind, (name, arguments) in self.scale.models.items():
            torch.manual_seed(0)
            model = timm.create_model(name, num_classes=len(digits.class_ids), **arguments).to(self.device)
            source = SourceModel(model, Preprocessing((3, SIDE, SIDE), MEAN, STD))
            demo.train(source, digits, self.scale.epochs, LEARNING_RATE, name, workloads.PROGRESS)
            save_file(model.cpu().state_dict(), self.folder / f"{kind}.safetensors")
        return Part()

    def run(self, name: str, kind: str, **flags: Any) -> Part:
        """Makes a whole run on one of the models, and on the digits."""
        model, arguments = self.scale.models[kind]
        inputs = {
            "model": model,
            "model_kwargs": arguments,
            "checkpoint": self.folder / f"{kind}.safetensors",
        }
        inputs |= {"img_size": SIDE, "mean": MEAN, "std": STD, "crop_pct": 1, "out": self.folder / name}
        devices = {"device": self.device, "train_device": self.device}
        result = pipeline.run(Config.of(inputs | devices | self.scale.flags | flags), workloads.PROGRESS)
        print_result(result)
        return Part(result=Record.of(result).result)

    def time_published_plan(self, runtime_name: str) -> Part:
        """Times DeiT-B in 16 bits, with random weights. All tokens are kept, as published."""
        dense = timm.create_model(PUBLISHED_MODEL, **self.scale.published).eval().to(self.device)
        pruned, usual = (
            Pruner(dense).prune(PUBLISHED_PLAN),
            open_runtime(Config(device=self.device)).deployment,
        )
        speedups, shape = {}, input_size(dense)
        for batch_size in self.scale.batch_sizes:
            own = replace(
                usual, runtime=runtime_name, batch_size=batch_size, dtype=half_precision(self.device)
            )
            images = torch.randn(batch_size, *shape)
            timers = [runtime_for(own).build(each, shape).timer(images) for each in (dense, pruned)]
            speedups[str(own)] = time_side_by_side(timers, Repeats(3)).speedup()
        return Part(speedups=speedups)

    def run_tests(self) -> Part:
        status = pytest.main(["--quiet", str(workloads.ROOT / "tests" / "test_cuda.py")])
        return Part(failure="tests/test_cuda.py failed." if status else None)

    def parts(self) -> dict[str, Callable[[], Part]]:
        """Returns the parts by name. If the time runs out, the last ones matter least."""
        runs: dict[str, dict[str, Any]] = {
            "front-door": {"kind": "vit", "speedup": 1.2},
            "deploy-on-cpu": {
                "kind": "vit",
                "optimize": True,
                "device": "cpu",
                "runtime": "onnx",
                "batch_size": 1,
            },
            "cnn": {"kind": "cnn", "levers": ("width",), "fewer_params": 30, **JOINT},
            "widths": {"kind": "vit", "levers": ("depth", "width"), "fewer_params": 30, **JOINT},
            "tokens": {"kind": "vit", "levers": ("depth", "tokens"), "speedup": 1.2, **OPTIMIZE_SEARCH},
            # With a GPU its baselines include torch.compile, which a small benchmark has no time for.
            "optimize": {
                "kind": "vit",
                "optimize": True,
                "runtime": "auto" if self.scale == FULL else "torch",
            },
        }
        parts: dict[str, Callable[[], Part]] = {"models": self.train_models}
        parts |= {f"deit-{each}": partial(self.time_published_plan, each) for each in self.scale.runtimes[:1]}
        parts |= {name: partial(self.run, name, **flags) for name, flags in runs.items()}
        parts |= {"tests": self.run_tests} if self.device != "cpu" else {}
        return parts | {
            f"deit-{each}": partial(self.time_published_plan, each) for each in self.scale.runtimes[1:]
        }


def measure(work: Callable[[], Part], file: Path, seconds: float) -> Part:
    """Runs a part in a process of its own, since an error of CUDA spoils every later call in one."""
    if seconds <= 0:
        return Part(failure="No time was left for it.")
    context, watch = multiprocessing.get_context("forkserver"), Stopwatch()
    context.set_forkserver_preload(
        ["pytest", "benchmarks.beyond_int8", "vitprune.runtimes.onnx", "onnxscript"]
    )
    (process := context.Process(target=_write_part, args=(work, file))).start()
    process.join(seconds)
    failure = "It ran out of time." if process.is_alive() else f"It ended with status {process.exitcode}."
    process.kill()
    process.join()
    return replace(read_json(file, Part) if file.exists() else Part(failure=failure), seconds=watch.seconds)


def _write_part(work: Callable[[], Part], file: Path) -> None:
    try:
        part = work()
    # Whatever fails, the other parts go on.
    except Exception as error:
        traceback.print_exc()
        cause = first_line(error).replace(str(file.parent), "").replace(sys.prefix, "")
        part = Part(failure=f"{type(error).__name__}: {cause}")
    write_json(file, part)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny models and runs, to try it on a CPU")
    parser.add_argument("--parts", nargs="+", metavar="NAME", help="only these, after the models")
    parser.add_argument(
        "--out", type=Path, help="for gpu.json and gpu-profile.json (default: benchmarks/results)"
    )
    flags, pacer = parser.parse_args(), Pacer(TOTAL_SECONDS)
    flags.out = flags.out or (workloads.ROOT / "runs" / "gpu-small" if flags.small else workloads.RESULTS)
    open_runtime(Config(device=flags.device))
    flags.out.mkdir(parents=True, exist_ok=True)
    report = Report(workloads.machine(flags.device), str(torch.__version__), {})
    if flags.parts and (flags.out / "gpu.json").exists():
        stored = read_json(flags.out / "gpu.json", Report)
        workloads.check_same_machine(flags.out / "gpu.json", [stored.machine], flags.device)
        report.parts.update(stored.parts)
    with scratch_folder() as scratch:
        parts = Bench(flags.device, SMALL if flags.small else FULL, folder := Path(scratch)).parts()
        if unknown := set(flags.parts or ()) - set(parts):
            parser.error(f"--parts takes {', '.join(parts)}, not {min(unknown)}")
        for name in dict.fromkeys(["models", *(flags.parts or parts)]):
            report.parts[name] = measure(
                parts[name], folder / f"{name}.json", min(pacer.seconds_left, PART_SECONDS)
            )
            write_json(flags.out / "gpu.json", report)
        if (profile := folder / "front-door" / PROFILE).exists():
            shutil.copy(profile, flags.out / "gpu-profile.json")
    for name, part in report.parts.items():
        print(f"{name}: {part.failure or 'passed'} ({part.seconds:.0f} s)")
        for deployment, speedup in part.speedups.items():
            print(
                f"  Measured over dense on {deployment}: {workloads.speedup_text(speedup)}; published: 1.58x"
            )
    if failed := [name for name, part in report.parts.items() if part.failure]:
        raise VitpruneError(f"These parts failed: {' '.join(failed)}. Give them to --parts to try again.")


if __name__ == "__main__":
    workloads.run(main)
