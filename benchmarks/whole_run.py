"""One whole run on a reference workload, with its peak memory."""

import resource
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import workloads
from vitprune import pipeline
from vitprune.core.config import split_names
from vitprune.outputs.summary import print_result
from vitprune.workload import Objects

# getrusage counts in bytes on macOS, and in kibibytes elsewhere.
PEAK_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


def main() -> None:
    parser = workloads.parser(__doc__)
    parser.add_argument("--speedup", type=float, required=True)
    parser.add_argument("--levers", type=split_names, default=workloads.FLOAT_LEVERS)
    parser.add_argument("--time-limit", type=float, metavar="MINUTES")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="search this, and measure no new one")
    parser.add_argument("--image-share", type=float, default=1.0, help="use only this much of each split")
    flags = parser.parse_args()
    if not 0 < flags.image_share <= 1:
        parser.error(f"--image-share is above 0 and at most 1, not {flags.image_share}.")
    config = replace(
        workloads.configure(flags),
        speedup=flags.speedup,
        levers=flags.levers,
        time_limit=flags.time_limit,
        profile=flags.profile,
        log_folder=workloads.ROOT / "runs",
    )
    splits = workloads.splits(flags.workload, config, flags.image_share)
    result = pipeline.run(config, workloads.PROGRESS, Objects(dataset=splits))
    print_result(result)
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * PEAK_UNIT_BYTES / 1e9
    minutes = result.seconds.total / 60
    print(f"Measured on {workloads.machine(config.device)}: {minutes:.1f} minutes, {peak_gb:.2f} GB")


if __name__ == "__main__":
    workloads.run(main)
