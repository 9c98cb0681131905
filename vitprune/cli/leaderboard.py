"""`vitprune leaderboard`."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from vitprune.cli.arguments import add_fields
from vitprune.cli.output import DONE, show
from vitprune.core.leaderboard import LeaderboardFlags
from vitprune.core.storage import coerce
from vitprune.report.terminal import TerminalProgress

SUMMARY = "Compare the search algorithms, on tables of really pruned and scored plans."
OUT = Path("runs/leaderboard")


def add_flags(parser: ArgumentParser) -> None:
    add_fields(parser, LeaderboardFlags)
    parser.add_argument("--out", type=Path, metavar="DIR", help=f"(default: {OUT.as_posix()})")


def execute(as_json: bool, out: Path = OUT, **flags: Any) -> int:
    parsed = coerce(LeaderboardFlags, flags)
    from vitprune.analysis.leaderboard import PLOT, run_leaderboard
    from vitprune.analysis.text import leaderboard_lines

    board = run_leaderboard(parsed, out, TerminalProgress(), {})
    show(board, [*leaderboard_lines(board), f"Plot: {out / PLOT}"], as_json)
    return DONE
