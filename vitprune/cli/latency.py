"""`vitprune latency`, which measures a target device for a search on another machine."""

import os
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitprune.cli.arguments import add_deployment, add_fields
from vitprune.cli.output import DONE, show
from vitprune.core.config import ALL_LEVERS, JOINT_ENV, Config
from vitprune.core.errors import InputError
from vitprune.core.storage import write_json
from vitprune.report.terminal import TerminalProgress

SUMMARY = "Measure a model's latency table on this device, or bundle it for a device without torch."
OUT = Path("latency.json")
# A bundle serves `optimize`, unless its flags say otherwise.
BUNDLE_DEFAULTS = {"env": JOINT_ENV, "levers": ALL_LEVERS, "runtime": "onnx", "batch_size": 1}


def add_flags(parser: ArgumentParser) -> None:
    add_fields(
        parser.add_argument_group("Model, as for `vitprune run`"),
        Config,
        ("model", "checkpoint", "model_kwargs", "img_size", "task", "levers", "env"),
        model={"required": True, "help": "folder, Hub ID, timm name or torchvision:NAME"},
    )
    written = parser.add_mutually_exclusive_group()
    written.add_argument("--out", type=Path, metavar="FILE", help=f"(default: {OUT})")
    written.add_argument(
        "--bundle",
        type=Path,
        metavar="DIR",
        help=f"write models and a script that times them elsewhere; defaults to --env {JOINT_ENV} "
        "--levers all --runtime onnx -b 1, as optimize needs",
    )
    add_deployment(parser)


def execute(as_json: bool, out: Path = OUT, bundle: Path | None = None, **flags: Any) -> int:
    config = Config.of((BUNDLE_DEFAULTS if bundle else {}) | flags)
    # The models of `optimize` resize their own images, which takes time too.
    is_for_optimize = (config.env, config.levers) == (JOINT_ENV, ALL_LEVERS)
    config = replace(config, optimize=is_for_optimize, train_device=config.device)
    if not bundle and (out.is_dir() or not (out.parent.is_dir() and os.access(out.parent, os.W_OK))):
        raise InputError(f"--out {out} cannot be written. Name a file in a writable folder.")
    from vitprune.compression.latency_table import bundle_latency_table, measure_latency_table

    command = "vitprune optimize" if is_for_optimize else f"vitprune run --env {config.env}"
    if bundle:
        table = bundle_latency_table(config, bundle, TerminalProgress())
        lines = [f"Copy {bundle} to the target, and run there: python {bundle.name}/measure.py"]
    else:
        write_json(out, table := measure_latency_table(config, TerminalProgress()))
        times = table.profile
        lines = [
            f"The table's median error on held-out plans: {times.check_error_percent:.1f}%",
            f"Measured on {table.machine} ({times.deployment}): dense {times.latency_ms:.2f} ms",
        ]
    show(
        table,
        [*lines, f"Then, on any machine: {command} --latency-table {out} --model ... --data ..."],
        as_json,
    )
    return DONE
