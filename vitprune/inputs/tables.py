"""Text files and CSV tables, as editors and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.limits import MAX_TABLE_BYTES, read_limited

DELIMITERS = ",;\t|"
# Titles and notes may stand above the header.
HEADER_WITHIN_ROWS = 20

# Each column's name, and the other names that it goes by.
Columns = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Row:
    """`place` names the file and the line, for a message."""

    place: str
    cells: Mapping[str, str]


@dataclass(frozen=True)
class Table:
    rows: tuple[Row, ...]
    unread_columns: tuple[str, ...]


def read_text(path: Path) -> str:
    raw = read_limited(path, MAX_TABLE_BYTES)
    try:
        return raw.decode("utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        # What Excel's plain "CSV" is on Western Windows.
        return raw.decode("cp1252", errors="replace")


def read_table(path: Path, columns: Columns, optional: Sequence[str] = ()) -> Table:
    text, required = read_text(path), [name for name in columns if name not in optional]
    known = {_spelling(alias): name for name, aliases in columns.items() for alias in (name, *aliases)}
    try:
        starts = [
            ([known.get(_spelling(cell)) for cell in cells], delimiter, index, cells)
            for delimiter in DELIMITERS
            for index, (_, cells) in enumerate(islice(_rows(text, delimiter), HEADER_WITHIN_ROWS))
        ]
        names, delimiter, index, header = max(
            starts, key=lambda start: len(set(start[0]) - {None}), default=([], ",", 0, [])
        )
        lines = list(islice(_rows(text, delimiter, strict=True), index + 1, None))
    except csv.Error as error:
        raise InputError(f"{path} is not a valid CSV file: {error}. Look for a stray quote.") from error
    if not set(required) <= set(names):
        raise InputError(f"{path} must start with a line that names these columns: {','.join(required)}.")
    for name in columns:
        if len(rivals := [cell for cell, each in zip(header, names, strict=True) if each == name]) > 1:
            raise InputError(f"{path} has two columns for {name}: {' and '.join(rivals[:2])}. Rename one.")
    # Files that were joined end to end repeat their header.
    rows = [_row(f"{path}, line {line}", cells, names) for line, cells in lines if cells != header]
    if not rows:
        raise InputError(f"{path} has no rows under its header.")
    return Table(
        tuple(rows), tuple(cell for cell, name in zip(header, names, strict=True) if cell and not name)
    )


def tidy(name: str) -> str:
    """One spelling of a class's name or index, whatever spaces and number format it was saved with."""
    name = " ".join(unicodedata.normalize("NFKC", name).split())
    is_float = re.fullmatch(r"-?\d+[.,]0+|-?\d([.,]\d+)?[eE][+-]\d\d?", name)
    return str(int(number)) if is_float and (number := float(name.replace(",", "."))).is_integer() else name


def _rows(text: str, delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _row(place: str, cells: list[str], names: Sequence[str | None]) -> Row:
    needed = max(index for index, name in enumerate(names) if name) + 1
    if len(cells) < needed or any(cells[len(names) :]):
        raise InputError(f"{place}: {len(cells)} values stand under {len(names)} columns. Correct the line.")
    named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    if any("\n" in cell or "\r" in cell for cell in named.values()):
        raise InputError(f"{place}: a value runs over several lines. Look for a stray quote.")
    return Row(place, named)


def _spelling(heading: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).casefold())
