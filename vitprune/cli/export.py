"""`vitprune export`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from vitprune.cli.arguments import add_fields
from vitprune.cli.output import DONE, TARGET_MISSED, show
from vitprune.report.terminal import TerminalProgress
from vitprune.serving.record import ExportOptions

SUMMARY = "Write a run's model for serving, and measure that file."


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    add(
        "--float",
        dest="in_float",
        action="store_true",
        help="in float32; by default as ONNX with standard operators",
    )
    add_fields(parser, ExportOptions)


def execute(run: Path, as_json: bool, **flags: Any) -> int:
    from vitprune.serving.export import export_run

    exported, is_newly_missed = export_run(run, ExportOptions(**flags), TerminalProgress())
    show(exported, exported.lines(), as_json)
    return TARGET_MISSED if is_newly_missed else DONE
