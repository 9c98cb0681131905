"""`vitprune analyze`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from vitprune.cli.arguments import INPUTS, add_deployment, add_fields
from vitprune.cli.output import DONE, show
from vitprune.core.analysis import STUDIES
from vitprune.core.config import Config
from vitprune.core.flags import split_names
from vitprune.core.storage import coerce
from vitprune.report.terminal import TerminalProgress

SUMMARY = "Study how a model responds to removing layers, with plots."
# The flags of a run that mean something else here.
HELP = {
    "profile": "take MAP's samples from this profile",
    "map_from": "the other model of the transfer study",
    "budget": "sites to remove (default: a third of them)",
    "epochs": "finetuning in the recovery study (default: 0.25)",
}


def add_flags(parser: ArgumentParser) -> None:
    add_fields(parser.add_argument_group("Model and data"), Config, INPUTS)
    add_deployment(parser)
    group = parser.add_argument_group("Studies")
    add = group.add_argument
    add("--studies", type=split_names, metavar="A,B", help=f"some of {','.join(STUDIES)} (default: all)")
    add("--table", type=Path, metavar="TABLE.csv", help="take MAP's samples from a table, as `map` does")
    add("--layers", type=int, metavar="N", help="blocks in the table's model")
    changes = {name: {"help": text} for name, text in HELP.items()}
    add_fields(group, Config, (*HELP, "sample_epochs", "seed", "out"), **changes)


def execute(
    as_json: bool,
    studies: tuple[str, ...] = (),
    table: Path | None = None,
    layers: int | None = None,
    **flags: Any,
) -> int:
    config = coerce(Config, flags)
    from vitprune.analysis.command import Request, analyze
    from vitprune.analysis.text import study_lines

    analysis, folder = analyze(Request(config, studies, table, layers), TerminalProgress())
    show(analysis, [*study_lines(analysis), f"Figures and plots: {folder}"], as_json)
    return DONE
