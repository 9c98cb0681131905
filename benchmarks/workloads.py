"""The reference workloads, and the flags that every benchmark shares."""

import argparse
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import steel
from vitprune.budget import choose_budget
from vitprune.compression.profiling import timed_sites
from vitprune.compression.recovery import TRAINING_PASSES
from vitprune.compression.site_samples import reuse_samples, sample_sites
from vitprune.compression.space import SearchSpace
from vitprune.core.config import Config
from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import Estimate, Result
from vitprune.core.storage import write_json
from vitprune.data.splits import Splits
from vitprune.evaluator.conversions import Conversion, conversions
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.data import read_splits
from vitprune.loading.load import load
from vitprune.pacer import Pacer
from vitprune.pruning.metrics import Score
from vitprune.pruning.trainer import TrainOptions
from vitprune.report.terminal import TerminalProgress
from vitprune.runtimes.base import open_runtime
from vitprune.store.profiles import read_profile
from vitprune.workload import Objects

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
MODEL_FLAGS = ("model", "checkpoint", "model_kwargs", "img_size", "crop_pct", "data", "num_threads")
PROGRESS = TerminalProgress()


class ImageBudget(NamedTuple):
    """About what a 30-minute run on 2 cores gives. It is fixed, so that a resumed benchmark stays fair."""

    quick_repair_images: int
    quick_selection_images: int
    replacement_images: int
    repair_images: int
    selection_images: int


@dataclass(frozen=True)
class Reference:
    """A workload, whose files are relative to the data root.

    Attributes:
        uses_labels: Without it, only the test images keep theirs.
        images: Only a workload of ViTPrune-v0 has them.
        finetune: Writes the dense model, where the data root has none: the checkpoint of the config's
            model, or a whole model's folder if the config names none.
    """

    config: Config
    uses_labels: bool = True
    images: ImageBudget | None = None
    finetune: Callable[[Path, Path, Progress], None] | None = None


WORKLOADS = {
    "dinov2-cifar10": Reference(
        Config("facebook/dinov2-small", data=Path("cifar10"), img_size=112, batch_size=8, num_threads=2),
        images=ImageBudget(105, 158, 480, 800, 1_000),
    ),
    "vit-base-imagenet": Reference(
        Config("google/vit-base-patch16-224", data=Path("imagenet.csv"), batch_size=1, num_threads=2),
        uses_labels=False,
        images=ImageBudget(16, 24, 80, 64, 90),
    ),
    "dinov2-caltech101": Reference(
        Config(
            "vit_small_patch14_dinov2",
            Path("caltech101-dinov2-small.safetensors"),
            img_size=112,
            crop_pct=1,
            data=Path("caltech101"),
            batch_size=1,
            num_threads=2,
        ),
        images=ImageBudget(160, 240, 480, 800, 1_000),
    ),
    "resnet18-steel": Reference(
        Config(steel.MODEL, data=Path("neu-det"), batch_size=1, num_threads=2), finetune=steel.finetune_resnet
    ),
    "dinov2-steel": Reference(
        Config(data=Path("neu-det"), batch_size=1, num_threads=2), finetune=steel.finetune_dinov2
    ),
}
TRANSFORMERS = [name for name, each in WORKLOADS.items() if each.images]


def parser(description: str | None, choices: Iterable[str] = TRANSFORMERS) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--workload", choices=list(choices), required=True)
    add_data_root(flags)
    flags.add_argument("--device", default="cpu")
    flags.add_argument("-b", "--batch-size", type=int, help="default: the workload's")
    return flags


def add_data_root(flags: argparse.ArgumentParser) -> None:
    flags.add_argument(
        "--data-root",
        type=Path,
        default=ROOT.parent / "shared" / "data",
        help="holds the workloads' images and checkpoints, as docs/benchmarks.md lists them",
    )


def configure(flags: argparse.Namespace) -> Config:
    config = located(flags.workload, flags.data_root)
    return replace(config, device=flags.device, batch_size=flags.batch_size or config.batch_size)


def located(name: str, data_root: Path) -> Config:
    """The workload's config, with its files' paths. A checkpoint that is trained here stays in runs/."""
    config, train = WORKLOADS[name].config, WORKLOADS[name].finetune
    data, checkpoint = data_root / str(config.data), config.checkpoint and data_root / config.checkpoint
    config = replace(config, data=data, checkpoint=checkpoint)
    if not train:
        return config
    trained = ROOT / "runs" / (f"{name}.safetensors" if config.model else name)
    if not trained.exists():
        trained.parent.mkdir(exist_ok=True)
        train(data, trained, PROGRESS)
    return replace(config, checkpoint=trained) if config.model else replace(config, model=str(trained))


def with_flags(name: str, data_root: Path, flags: dict[str, Any]) -> Config:
    """Returns the config of a run on the workload's model and data, with these further flags."""
    reference = located(name, data_root)
    return Config.of({each: getattr(reference, each) for each in MODEL_FLAGS} | flags)


def splits(name: str, config: Config) -> Splits:
    whole = read_splits(config, PROGRESS)
    if WORKLOADS[name].uses_labels:
        return whole
    calibration, selection = (
        [replace(each, class_id=None) for each in examples]
        for examples in (whole.calibration, whole.selection)
    )
    return replace(whole, calibration=calibration, selection=selection)


def open_evaluator(name: str, config: Config, work_threads: int | None = None) -> Evaluator:
    """`work_threads` lets two jobs share the cores. It suits only work that times no model."""
    workload = load(config, PROGRESS, Objects(dataset=splits(name, config)))
    torch.set_num_threads(work_threads or workload.deployment.threads)
    images = WORKLOADS[name].images
    assert images
    budget = replace(choose_budget(workload, config, config.levers), **images._asdict())
    return Evaluator(workload, budget, PROGRESS)


def finetune(
    evaluator: Evaluator, model: torch.nn.Module, plan: Plan, before: Score, pacer: Pacer
) -> tuple[Score, float]:
    """Finetunes a model in place for all of the pacer's time, and returns its score and its epochs."""
    pace = pacer.pace("finetuning", 1, TRAINING_PASSES * evaluator.budget.image_seconds)
    return evaluator.train(model, plan, before, TrainOptions(math.inf), pace=pace)


def timed_profile(name: str, evaluator: Evaluator) -> Profile:
    """With its latency table, which is measured once on each machine. It may lack samples."""
    path = _profile_path(name)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_json(path, timed_sites(evaluator, Config(), ("depth", "tokens")))
    SearchSpace(Config(profile=path), PROGRESS).check_workload(evaluator.workload)
    return read_profile(path)


def cached_profile(name: str, evaluator: Evaluator) -> Profile:
    """With all its samples, which are taken up where they were interrupted."""
    profile = reuse_samples(timed_profile(name, evaluator), evaluator)
    return sample_sites(profile, evaluator, partial(write_json, _profile_path(name)))


def _profile_path(name: str) -> Path:
    return ROOT / "runs" / f"{name}-profile.json"


def best_conversion(config: Config, result: Result) -> Conversion:
    """Returns the conversion that was a run's best baseline. A run keeps no file of it."""
    offered = conversions(config, open_runtime(config), SILENT)
    return next(each for each in offered if each.name == result.best_baseline)


def machine(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    capabilities = torch.cpu.get_capabilities()
    return f"{capabilities['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"


def check_same_machine(path: Path, stored: Iterable[str], device: str) -> None:
    """Refuses to add a row to those of another machine, where equal minutes were not equal work."""
    if others := sorted(set(stored) - {machine(device)}):
        raise InputError(f"{path} has rows from {others[0]}. Delete it, or choose another --out.")


def speedup_text(speedup: Estimate) -> str:
    return f"{speedup.measured:.2f}x ({speedup.low:.2f} to {speedup.high:.2f})"


def run(main: Callable[[], None]) -> None:
    try:
        main()
    except VitpruneError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
