"""The command line.

Each command is a module with a `SUMMARY`, a function `add_flags` for its parser, and a function `execute`,
which takes the parsed flags and returns the exit status. It imports the rest of vitprune only in `execute`,
so that `--help` is quick.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from vitprune.cli import (
    analyze,
    evaluate,
    export,
    fit_map,
    latency,
    launch,
    leaderboard,
    optimize,
    predict,
    report,
    run,
)
from vitprune.core.errors import InputError, VitpruneError
from vitprune.core.predict_script import escape_unencodable_output
from vitprune.core.secrets import without_password
from vitprune.core.text import printable

FAILED, BAD_INPUT, INTERRUPTED, TERMINATED = 1, 2, 130, 143
COMMANDS = {
    "optimize": optimize,
    "run": run,
    "analyze": analyze,
    "leaderboard": leaderboard,
    "predict": predict,
    "latency": latency,
    "eval": evaluate,
    "export": export,
    "report": report,
    "map": fit_map,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that the arguments name, and returns its exit status."""
    escape_unencodable_output()
    try:
        arguments = vars(build_parser().parse_args(argv))
        return launch.start(arguments.pop("command"), arguments)
    except VitpruneError as error:
        print(f"vitprune: error: {printable(without_password(str(error)))}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt as interrupt:
        print("vitprune: interrupted.", file=sys.stderr)
        return TERMINATED if isinstance(interrupt, launch.Terminated) else INTERRUPTED


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of all commands. A flag that is not given is left out, for its field's default."""
    parser = _Parser(
        prog="vitprune", description="Make a trained vision model faster, and measure the result."
    )
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        own = subparsers.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False
        )
        own.set_defaults(command=command.execute)
        own.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        own.argument_default = argparse.SUPPRESS
        command.add_flags(own)
    return parser


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        # Each command refuses its own unknown flags, so that the message names that command's help.
        parsed, unknown = super().parse_known_args(*args, **kwargs)
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return parsed, unknown
