"""`vitprune latency`, which runs on the target device."""

import os
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from vitprune.cli.arguments import add_deployment, add_fields
from vitprune.cli.output import DONE, show
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.storage import write_json
from vitprune.report.terminal import TerminalProgress

SUMMARY = "Measure a model's latency table on this device, for a search on another."
OUT = Path("latency.json")


def add_flags(parser: ArgumentParser) -> None:
    add_fields(
        parser.add_argument_group("Model, as for `vitprune run`"),
        Config,
        ("model", "checkpoint", "model_kwargs", "img_size", "task", "levers", "env"),
        model={"required": True, "help": "folder, Hub ID, timm name or torchvision:NAME"},
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"(default: {OUT})")
    add_deployment(parser)


def execute(as_json: bool, out: Path = OUT, **flags: Any) -> int:
    config = Config.of(flags)
    if out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise InputError(f"--out {out} cannot be written. Name a file in a writable folder.")
    from vitprune.compression.latency_table import measure_latency_table

    table = measure_latency_table(config, TerminalProgress())
    write_json(out, table)
    times = table.profile
    lines = [
        f"The table's median error on held-out plans: {times.check_error_percent:.1f}%",
        f"Measured on {table.machine} ({times.deployment}): dense {times.latency_ms:.2f} ms",
        f"Search for this device on any machine with: vitprune run --env {config.env} --latency-table {out}",
    ]
    show(table, lines, as_json)
    return DONE
