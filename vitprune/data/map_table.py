"""A CSV table of MAP samples."""

import math
from pathlib import Path

import numpy as np

from vitprune.core.analysis import MapSamples
from vitprune.core.errors import InputError
from vitprune.core.limits import MAX_BLOCKS
from vitprune.data.tables import Columns, read_table

COLUMNS: Columns = {"attention_removed": (), "gelu_removed": (), "accuracy": ()}


def read_map_table(path: Path, layers: int) -> MapSamples:
    if not 1 <= layers <= MAX_BLOCKS:
        raise InputError(f"--layers must be from 1 to {MAX_BLOCKS}, not {layers}.")
    samples = [
        (
            _count(row.cells["attention_removed"], layers, row.place),
            _count(row.cells["gelu_removed"], layers, row.place),
            _percent(row.cells["accuracy"], row.place),
        )
        for row in read_table(path, COLUMNS).rows
    ]
    attention_removed, gelu_removed, accuracies = map(np.array, zip(*samples, strict=True))
    return MapSamples(attention_removed, gelu_removed, accuracies, layers)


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
