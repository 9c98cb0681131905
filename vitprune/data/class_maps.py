"""`--class-map`: the names of a model's classes, in the order of its outputs."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitprune.core.errors import InputError
from vitprune.core.storage import read_document
from vitprune.data.labels import has_control_characters
from vitprune.data.tables import Columns, read_table, read_text, tidy

COLUMNS: Columns = {
    "name": ("label", "class", "class_name", "category"),
    "index": ("id", "idx", "class_id", "class_idx", "class_index", "label_id"),
}


def read_class_map(path: Path) -> tuple[str, ...]:
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        raise InputError(f"--class-map {path} is a pickle, which could run code. Save it as JSON.")
    if suffix == ".json":
        pairs = _json_pairs(read_document(path), path)
    elif suffix in (".csv", ".tsv"):
        table = read_table(path, COLUMNS, optional=("index",))
        rows = table.rows
        if table.unread_columns and "index" not in rows[0].cells:
            raise InputError(
                f"--class-map {path} has the column {table.unread_columns[0]}. If that gives the order, "
                "name it index; if the rows do, remove it."
            )
        pairs = [(row.cells.get("index", index), row.cells["name"]) for index, row in enumerate(rows)]
    else:
        pairs = list(enumerate(read_text(path).strip().splitlines()))
    return _in_order(pairs, path)


def _json_pairs(document: Any, path: Path) -> list[tuple[Any, Any]]:
    if isinstance(document, list):
        return list(enumerate(document))
    if not isinstance(document, dict):
        raise InputError(f"--class-map {path} must hold a list of names, or an object of names and indices.")
    if all(type(index) in (int, float) for index in document.values()) or not all(map(str.isdigit, document)):
        return [(index, name) for name, index in document.items()]
    # Keras's ImageNet index gives each class a WordNet ID and then a name.
    return [(index, name[0] if name and isinstance(name, list) else name) for index, name in document.items()]


def _in_order(pairs: Sequence[tuple[Any, Any]], path: Path) -> tuple[str, ...]:
    by_index = {tidy(str(index)): name for index, name in pairs}
    names = []
    for index in range(max(len(pairs), 1)):
        name = by_index.get(str(index))
        if type(name) not in (str, int) or not str(name).strip():
            raise InputError(
                f"--class-map {path} has no name for class {index}. Name each class once, counting from 0."
            )
        if has_control_characters(str(name)):
            raise InputError(f"--class-map {path}: the name {name!r} holds a control character. Remove it.")
        names.append(str(name).strip())
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"--class-map {path} names '{name}' {count} times. Give each class its own name.")
    return tuple(names)
