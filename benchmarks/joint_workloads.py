"""The workloads of JointCompress-v0: a CNN, a ViT and a generated table."""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import workloads
from benchmarks.workloads import PROGRESS
from examples import fraud
from vitprune.budget import choose_budget
from vitprune.compression.profiling import measure_profile
from vitprune.compression.space import SearchSpace
from vitprune.core.config import JOINT_DEFAULTS, JOINT_ENV, Config
from vitprune.core.profile import Profile
from vitprune.core.storage import write_json
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.load import load
from vitprune.run import Run
from vitprune.store.profiles import read_profile
from vitprune.workload import Objects

CONFIGS = {
    **{name: workloads.WORKLOADS[name].config for name in ("dinov2-cifar10", "resnet18-steel")},
    "fraud": Config(in_memory_model=True, in_memory_data=True, metric="f1", batch_size=256, num_threads=2),
}


def configure(flags: argparse.Namespace) -> tuple[Config, Objects]:
    """Trains the dense model, where the workload has one of its own."""
    if flags.workload in workloads.WORKLOADS:
        config, given = workloads.located(flags.workload, flags.data_root), Objects()
    else:
        training, others = fraud.payments()
        config, given = CONFIGS[flags.workload], Objects(fraud.trained(training), others)
    config = replace(config, env=JOINT_ENV, device=flags.device, **JOINT_DEFAULTS)
    return replace(config, batch_size=flags.batch_size or config.batch_size), given


def open_evaluator(config: Config, given: Objects) -> Evaluator:
    workload = load(config, PROGRESS, given)
    torch.set_num_threads(workload.deployment.threads)
    return Evaluator(workload, choose_budget(workload, config, config.levers), PROGRESS, seed=config.seed)


def cached_profile(path: Path, evaluator: Evaluator, config: Config) -> Profile:
    """Measured once on each machine."""
    space = SearchSpace(replace(config, profile=path if path.exists() else None), PROGRESS)
    space.check_workload(evaluator.workload)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with TemporaryDirectory() as folder, Run(replace(config, out=Path(folder)), PROGRESS) as run:
            write_json(path, measure_profile(space, evaluator, run))
    return read_profile(path)
