"""The time of one process against two, on a thread each: one plan's repair, scoring and finetuning."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks import workloads
from vitprune.budget import choose_budget
from vitprune.core.config import Config
from vitprune.core.errors import VitpruneError
from vitprune.core.plan import Plan
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.load import load
from vitprune.pruning.trainer import TrainOptions
from vitprune.scale.torchrun import process_group

IMAGES = {"replacement_images": 64, "repair_images": 240, "selection_images": 240, "training_images": 160}
JOBS = ("repair", "scoring", "finetuning")


def measure(config: Config) -> dict[str, float]:
    """Seconds for each job, and what it gave. Each includes reading the images and sending the model."""
    torch.set_num_threads(1)
    workload = load(replace(config, num_threads=1))
    evaluator = Evaluator(
        workload, replace(choose_budget(workload, config, config.levers), bfloat16=False, **IMAGES)
    )
    teacher, depth = evaluator.teacher, len(workload.pruner.blocks)
    plan = Plan(tuple(range(depth // 2, depth, 2)), tuple(range(depth // 2, depth - 1)))
    model = workload.pruner.prune(plan, evaluator.replacements)
    teacher.targets({})

    started = time.monotonic()
    teacher.worker.repair(model, plan, {}, False)
    repaired = time.monotonic()
    score = teacher.score(model)
    scored = time.monotonic()
    trained = evaluator.train(model, plan, score, TrainOptions(epochs=1, validations=1))[0]
    seconds = (repaired - started, scored - repaired, time.monotonic() - scored)
    return dict(zip(JOBS, seconds, strict=True)) | {
        "accuracy after the repair": score.accuracy,
        "logit error after the repair": score.logit_error,
        "accuracy after finetuning": trained.accuracy,
        "logit error after finetuning": trained.logit_error,
    }


def launch(processes: int, out: Path) -> dict[str, float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "-m", "benchmarks.scaling", *sys.argv[1:], "--worker", str(out)]
    if subprocess.run(command, cwd=workloads.ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode:
        raise VitpruneError(f"The run with {processes} process(es) failed; its error is above.")
    return json.loads(out.read_text())


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--worker", type=Path, help="set by this script, for the processes that it starts")
    flags = parser.parse_args()
    if flags.worker:
        with process_group(flags.device) as rank:
            if rank.group.rank:
                rank.serve()
            else:
                flags.worker.write_text(json.dumps(measure(workloads.configure(flags))))
        return
    with TemporaryDirectory() as folder:
        one, two = (launch(processes, Path(folder, "figures.json")) for processes in (1, 2))
    print(f"{flags.workload}, measured on {workloads.machine(flags.device)}")
    print(", ".join(f"{count} {name.replace('_', ' ')}" for name, count in IMAGES.items()), end="\n\n")
    print("| | One process | Two processes | Ratio |\n|---|---|---|---|")
    for name in one:
        unit, digits = (" s", 1) if name in JOBS else ("", 4)
        figures = f"{one[name]:.{digits}f}{unit} | {two[name]:.{digits}f}{unit}"
        print(
            f"| {name} | {figures} | {one[name] / two[name]:.2f} |" if unit else f"| {name} | {figures} | |"
        )


if __name__ == "__main__":
    workloads.run(main)
