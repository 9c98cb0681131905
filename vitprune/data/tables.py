"""Text files and tables, as editors and spreadsheets save them."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from vitprune.core.errors import InputError
from vitprune.core.limits import MAX_TABLE_BYTES, read_limited

DELIMITERS = ",;\t|"
# Titles and notes may stand above the header.
HEADER_WITHIN_ROWS = 20

# Each column's name, and the other names that it goes by.
Columns = Mapping[str, Sequence[str]]


class MissingColumnError(InputError):
    """A table lacks a required column."""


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
    """UTF-8 or UTF-16, or else Windows-1252, which is Excel's plain "CSV" on Western Windows."""
    # Imported here, since it takes a moment and most runs read no table.
    from ftfy import guess_bytes

    return guess_bytes(read_limited(path, MAX_TABLE_BYTES))[0].removeprefix("\ufeff")


def read_json_lines(path: Path, columns: Columns) -> Table:
    records = {}
    for line, text in enumerate(re.split(r"\r\n?|\n", read_text(path)), start=1):
        try:
            if text.strip():
                records[f"{path}, line {line}"] = {**json.loads(text)}
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}, line {line} is no JSON object. Write one on each line.") from error
    if not records:
        raise InputError(f"{path} is empty.")
    keys = dict.fromkeys(key for record in records.values() for key in record)
    names = column_names(list(keys), columns, path)
    rows = tuple(record_row(place, record, names) for place, record in records.items())
    return Table(rows, tuple(key for key in keys if key not in names))


def column_names(headings: Sequence[str], columns: Columns, path: Path) -> dict[str, str]:
    """The column that each known heading stands for."""
    known = _aliases(columns)
    names = {each: known[_spelling(each)] for each in headings if _spelling(each) in known}
    for name in columns:
        if len(rivals := [each for each in headings if names.get(each) == name]) > 1:
            raise InputError(f"{path} has two columns for {name}: {' and '.join(rivals[:2])}. Rename one.")
    return names


def record_row(place: str, record: Mapping[str, Any], names: Mapping[str, str]) -> Row:
    """A typed record as text. A list becomes JSON."""

    def text(value: Any) -> str:
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)

    return Row(place, {name: text(record.get(key)) for key, name in names.items()})


def read_table(path: Path, columns: Columns, optional: Sequence[str] = ()) -> Table:
    text, required = read_text(path), [name for name in columns if name not in optional]
    known = _aliases(columns)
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
        raise MissingColumnError(
            f"{path} must start with a line that names these columns: {','.join(required)}."
        )
    column_names(header, columns, path)
    # Files that were joined end to end repeat their header.
    rows = [_row(f"{path}, line {line}", cells, names) for line, cells in lines if cells != header]
    if not rows:
        raise InputError(f"{path} has no rows under its header.")
    return Table(
        tuple(rows), tuple(cell for cell, name in zip(header, names, strict=True) if cell and not name)
    )


def tidy(name: str) -> str:
    """Returns a key for comparing names, whatever spaces, width and number format they were saved with.

    It is never shown or stored: a label stays as the user typed it.
    """
    return as_number(" ".join(unicodedata.normalize("NFKC", name).split()))


def as_number(name: str) -> str:
    """Returns a whole number that was saved as a float in its plain form, and any other name as it is."""
    # In 1,000 and 1.000 the mark may stand for thousands.
    is_float = re.fullmatch(r"-?\d+[.,](0|00|0{4,})|-?\d([.,]\d+)?[eE][+-]\d\d?", name)
    return str(int(number)) if is_float and (number := float(name.replace(",", "."))).is_integer() else name


def _aliases(columns: Columns) -> dict[str, str]:
    return {_spelling(alias): name for name, aliases in columns.items() for alias in (name, *aliases)}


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
