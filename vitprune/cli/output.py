"""The exit statuses of the commands, and how they print."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vitprune.core.storage import to_json
from vitprune.core.text import printable

DONE, TARGET_MISSED = 0, 3


def show(value: Any, lines: Iterable[str], as_json: bool) -> None:
    """Prints a dataclass as JSON, or else the lines that describe it."""
    print(to_json(value) if as_json else "".join(f"{printable(line)}\n" for line in lines), end="")


def warn_of_failure(run: Path) -> None:
    """Prints a warning if a run's model missed its target, or was never tested."""
    from vitprune.report.doubt import doubt_about

    if doubt := doubt_about(run):
        print(printable(f"Warning: {run}: {doubt}"), file=sys.stderr)
