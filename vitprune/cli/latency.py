"""`vitprune latency`, which runs on the target device."""

import os
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vitprune.cli.arguments import add_deployment, add_fields
from vitprune.cli.output import DONE, show
from vitprune.core.config import Config
from vitprune.core.device_table import DeviceTable
from vitprune.core.errors import InputError
from vitprune.core.storage import write_json
from vitprune.outputs.terminal import TerminalProgress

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
    from vitprune.stages.profile import measure_device_table

    table = measure_device_table(config, TerminalProgress())
    write_json(out, table)
    advice = (
        f"Search for this device on any machine with: vitprune run --env {config.env} --latency-table {out}"
    )
    show(table, [*_lines(table), advice], as_json)
    return DONE


def _lines(table: DeviceTable) -> Iterator[str]:
    from vitprune.predictor.sites.costs import PlanCosts

    if table.layout and table.latency:
        dense_ms = PlanCosts(table.layout, table.latency).dense_latency_ms
        yield f"The table's median error on held-out plans: {table.latency.check_error_percent:.1f}%"
    else:
        dense_ms = table.layers.latency_ms if table.layers else 0
    yield f"Measured on {table.machine} ({table.deployment}): dense {dense_ms:.2f} ms"
