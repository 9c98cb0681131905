"""`vitprune report`."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from vitprune.cli.output import DONE, show

SUMMARY = "Write a run's report.html again, from its folder alone."


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="(default: inside the run's folder)")


def execute(run: Path, as_json: bool, out: Path | None = None) -> int:
    from vitprune.report.writing import write_report

    written = write_report(run, out)
    if written.warning:
        print(f"Warning: {written.warning}", file=sys.stderr)
    show(written, [f"Report: {written.file}"], as_json)
    return DONE
