"""The greatest inputs that vitprune takes. Past them it refuses, before they cost time or memory."""

from collections.abc import Iterable
from pathlib import Path

from vitprune.core.errors import InputError

# The shorter side is resized to the model's, so the longer one grows by this factor over it.
MAX_ASPECT = 500
# Of a model's input.
MAX_SIDE, MAX_TOKENS = 4_096, 70_000
MAX_JSON_BYTES = 64_000_000
# Each wrong value takes about a kilobyte to report.
MAX_JSON_VALUES = 500_000
MAX_PLAN_BYTES = 1_000_000
MAX_TABLE_BYTES = 1_000_000_000
MAX_BLOCKS = 128
MAX_PARAMETERS = 10_000_000_000


def check_depth(blocks: int, source: object) -> None:
    if not 1 <= blocks <= MAX_BLOCKS:
        raise InputError(f"{source} has {blocks} blocks, and vitprune takes 1 to {MAX_BLOCKS}. Correct it.")


def check_range(name: str, numbers: Iterable[float | None], least: float, most: float = 1e12) -> None:
    """Refuses a figure of a profile that is out of range, or is not a number."""
    for number in numbers:
        if number is not None and not least <= number <= most:
            raise InputError(f"A profile's {name} is from {least} to {most:g}, not {number}.")


def read_limited(path: Path, most_bytes: int) -> bytes:
    try:
        if (size := path.stat().st_size) > most_bytes:
            raise InputError(
                f"{path} has {size / 1e6:,.0f} MB, and such a file may have {most_bytes / 1e6:,.0f} MB. "
                "Check that it is the right one."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
