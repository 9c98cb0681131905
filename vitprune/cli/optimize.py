"""`vitprune optimize`, which is `run` with other defaults and a shorter help."""

import argparse

from vitprune.cli import run
from vitprune.runtimes import RUNTIMES

SUMMARY = "Make a model faster, and compare it with what a free conversion gives."
HELP = {
    "model": "folder, Hub ID, timm name or torchvision:NAME",
    "checkpoint": "your weights, for a timm or torchvision name",
    "data": "image folder, manifest or Parquet files",
    "speedup": "least speed-up (default: the most within --max-drop)",
    "latency_ms": "greatest median latency of a batch",
    "max_drop": "greatest loss of accuracy (default: 1)",
    "relative_to": "given (default): your model; best: the best conversion",
    "device": "where the model will run: cpu (default), cuda or mps",
    "runtime": f"auto (default), {', '.join(RUNTIMES)}",
    "batch_size": "images in one timed call (default: 1)",
    "time_limit": "(default: 30)",
    "out": "(default: a new folder in runs/)",
}

execute = run.execute


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds all the flags of `run`, and hides those that `HELP` lacks."""
    run.add_flags(parser)
    parser.set_defaults(optimize=True)
    parser.usage = "vitprune optimize --model MODEL --data PATH [options]"
    parser.epilog = "`vitprune run --help` has the rest, such as --student and --latency-table."
    for group in parser._action_groups:
        group.title, group.description = group.title and group.title.partition(" (")[0], None
        for action in group._group_actions:
            action.help = HELP.get(action.dest, argparse.SUPPRESS)
            action.metavar = {"runtime": "NAME", "relative_to": "WHAT"}.get(action.dest, action.metavar)
