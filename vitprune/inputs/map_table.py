"""A CSV table of MAP samples."""

import csv
import io
import math
from pathlib import Path

import numpy as np

from vitprune.core.analysis import MapSamples
from vitprune.core.errors import InputError

COLUMNS = ("attention_removed", "gelu_removed", "accuracy")


def read_map_table(path: Path, layers: int) -> MapSamples:
    if layers < 1:
        raise InputError(f"--layers must be 1 or more, not {layers}.")
    rows = _rows(path)
    header = [cell.lower().replace(" ", "_") for cell in rows[0][1]] if rows else []
    if any(header.count(column) != 1 for column in COLUMNS):
        raise InputError(
            f"{path} must start with a line that names each of these columns once: {','.join(COLUMNS)}."
        )
    samples = []
    for line, cells in rows[1:]:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: {len(cells)} values stand under {len(header)} columns.")
        attention, gelu, accuracy = (cells[header.index(column)] for column in COLUMNS)
        place = f"{path}, line {line}"
        samples.append(
            (_count(attention, layers, place), _count(gelu, layers, place), _percent(accuracy, place))
        )
    if not samples:
        raise InputError(f"{path} has no samples under its header.")
    attention_removed, gelu_removed, accuracies = map(np.array, zip(*samples, strict=True))
    return MapSamples(attention_removed, gelu_removed, accuracies, layers)


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    try:
        raw = path.read_bytes()
        text = raw.decode(
            "utf-16" if raw.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace"
        )
        delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        return [(rows.line_num, [cell.strip() for cell in row]) for row in rows if any(map(str.strip, row))]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}.") from error


def _number(cell: str) -> float:
    try:
        # No value here reaches 1,000, so a comma can only be a decimal mark.
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _count(cell: str, layers: int, place: str) -> int:
    count = _number(cell)
    if not (count.is_integer() and 0 <= count <= layers):
        raise InputError(
            f"{place}: '{cell}' is not a count of layers from 0 to {layers}. Correct it, or --layers."
        )
    return int(count)


def _percent(cell: str, place: str) -> float:
    accuracy = _number(cell.removesuffix("%"))
    if not 0 <= accuracy <= 100:
        raise InputError(f"{place}: '{cell}' is not an accuracy from 0 to 100.")
    return accuracy
