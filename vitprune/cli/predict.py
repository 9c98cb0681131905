"""`vitprune predict`."""

import json
from argparse import ArgumentParser
from pathlib import Path

from vitprune.cli.output import DONE, warn_of_failure
from vitprune.core.predict_script import as_text
from vitprune.core.text import printable
from vitprune.report.terminal import TerminalProgress

SUMMARY = "Run a run's model on image files."


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE")


def execute(run: Path, images: list[Path], as_json: bool) -> int:
    from vitprune.serving.inference import predict_files

    predictions = predict_files(run, images, TerminalProgress())
    warn_of_failure(run)
    lines = [f"{printable(each['image'])}\t{as_text(each)}" for each in predictions]
    print(json.dumps(predictions, indent=1) if as_json else "\n".join(lines))
    return DONE
