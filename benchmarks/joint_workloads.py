"""The workloads of JointCompress-v0: W3, W1 and a generated table."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import steel, workloads
from benchmarks.workloads import PROGRESS
from examples import fraud
from vitprune.core.config import JOINT_DEFAULTS, JOINT_ENV, Config
from vitprune.core.joint import JointProfile
from vitprune.core.progress import NO_DEADLINE
from vitprune.core.storage import read_json, write_json
from vitprune.runtimes.runners import resolve_deployment
from vitprune.stages.joint.effort import choose_effort
from vitprune.stages.joint.lab import JointLab
from vitprune.stages.joint.load import load
from vitprune.stages.joint.profile import check_belongs, measure_profile
from vitprune.stages.load import Objects

CONFIGS = {
    "W1": workloads.WORKLOADS["W1"].config,
    "W3": Config(steel.MODEL, data=Path("neu-det"), batch_size=1, num_threads=2),
    "fraud": Config(in_memory_model=True, in_memory_data=True, batch_size=256, num_threads=2),
}


def configure(flags: argparse.Namespace) -> tuple[Config, Objects]:
    """Trains the dense model, where the workload has one of its own."""
    config = replace(CONFIGS[flags.workload], env=JOINT_ENV, device=flags.device, **JOINT_DEFAULTS)
    config = replace(config, batch_size=flags.batch_size or config.batch_size)
    if config.data is None:
        training, others = fraud.payments()
        return replace(config, metric="f1"), Objects(fraud.trained(training), others)
    data, checkpoint = flags.data_root / config.data, None
    if flags.workload == "W3":
        checkpoint = workloads.ROOT / "runs" / "W3.safetensors"
        if not checkpoint.exists():
            steel.train(data, checkpoint, PROGRESS)
    return replace(config, data=data, checkpoint=checkpoint), Objects()


def open_lab(config: Config, given: Objects) -> JointLab:
    deployment = resolve_deployment(config.device, config.runtime, config.batch_size, config.num_threads)
    torch.set_num_threads(deployment.threads)
    torch.manual_seed(config.seed)
    workload = load(config, deployment, PROGRESS, given)
    return JointLab(workload, choose_effort(workload, NO_DEADLINE), config.seed, PROGRESS)


def cached_profile(path: Path, lab: JointLab, config: Config) -> JointProfile:
    """Measured once on each machine."""
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        write_json(path, measure_profile(lab, config, NO_DEADLINE))
    check_belongs(profile := read_json(path, JointProfile), lab.workload, replace(config, profile=path))
    return profile
