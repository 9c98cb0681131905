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
from vitprune.core.config import Config
from vitprune.core.errors import VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.progress import NO_DEADLINE, SILENT
from vitprune.pruning.distil import DistilOptions
from vitprune.runtimes.runners import resolve_deployment
from vitprune.stages.crew import joined, load_everywhere
from vitprune.stages.effort import choose_effort
from vitprune.stages.lab import Lab

IMAGES = {"stand_in_images": 64, "repair_images": 240, "selection_images": 240, "lesson_images": 160}
JOBS = ("repair", "scoring", "finetuning")


def measure(config: Config) -> dict[str, float]:
    """Seconds for each job, and what it gave. Each includes reading the images and sending the model."""
    deployment = resolve_deployment(config.device, config.runtime, config.batch_size, 1)
    torch.set_num_threads(1)
    torch.manual_seed(config.seed)
    workload = load_everywhere(config, deployment, SILENT)
    effort = replace(choose_effort(workload, config, 1, NO_DEADLINE), bfloat16=False, **IMAGES)
    teacher, depth = Lab(workload, effort, SILENT).teacher, workload.layout.depth
    plan = Plan(tuple(range(depth // 2, depth, 2)), tuple(range(depth // 2, depth - 1)))
    model = workload.surgeon.cut(plan, teacher.stand_ins)
    _ = teacher.lessons

    started = time.monotonic()
    teacher.workshop.repair(model, plan)
    repaired = time.monotonic()
    score = teacher.score(model)
    scored = time.monotonic()
    trained = teacher.train(model, None, score, DistilOptions(epochs=1, checks=1)).score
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
        with joined(flags.device) as crew:
            if crew.team.rank:
                crew.follow()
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
