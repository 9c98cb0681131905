"""Manifests and the Hub's metadata files: one row for each image, with its path, label and split."""

import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.data.checking import ImageFile
from vitprune.data.labels import LabelFormat, has_control_characters
from vitprune.data.listing import SPLIT_NAMES, Listing, split_names
from vitprune.data.tables import Columns, Row, Table, read_json_lines, read_table, tidy

COLUMNS: Columns = {
    "path": ("file", "file_name", "file_path", "image", "image_path"),
    "label": ("class", "class_name", "category", "target"),
    "split": ("set", "subset"),
}
# How spreadsheets, pandas and databases write a missing or failed value. "None" may well be a class.
BLANK = re.compile(r"|#?n/a|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)


def columns_for(label_format: LabelFormat, is_hub: bool) -> Columns:
    """A vector may stand in one column, or in one for each output under that output's name."""
    columns = dict(COLUMNS)
    if is_hub or label_format.has_vectors:
        columns["label"] = (*columns["label"], "labels")
    if label_format.task == "multi-label":
        columns["label"] = (*columns["label"], "tags")
    if label_format.has_vectors:
        columns |= {f"output {index}": (name,) for index, name in enumerate(label_format.names)}
    return columns


def read_manifest(manifest: Path, label_format: LabelFormat, progress: Progress) -> Table:
    columns = columns_for(label_format, is_hub=manifest.stem.lower() == "metadata")
    if manifest.suffix.lower() == ".jsonl":
        table = read_json_lines(manifest, columns)
    else:
        table = read_table(manifest, columns, optional=[name for name in columns if name != "path"])
    note_unread(manifest, table.unread_columns, progress)
    return table


def note_unread(source: Path, unread: Sequence[str], progress: Progress) -> None:
    if unread:
        progress.note(
            f"{source} has columns that are not read: {', '.join(unread)}. "
            f"Those that are read are named {', '.join(COLUMNS)}."
        )


def list_manifests(
    source: Path, tables: dict[Path, Table], label_format: LabelFormat, progress: Progress
) -> Listing:
    """Of a folder `source`, an image without a split of its own is in that of its subfolder."""
    files: dict[tuple[Path, str], ImageFile] = {}
    in_folder = source.is_dir()
    stated = (row.cells.get("split", "") for table in tables.values() for row in table.rows)
    names = split_names([*stated, *(each.name for each in source.glob("*/") if in_folder)])
    for manifest, table in tables.items():
        for row in table.rows:
            path = _path(row, manifest.parent)
            top = path.relative_to(source).parts[0] if in_folder and path.is_relative_to(source) else ""
            split = split_of(row, names.get(top.lower(), "train"), names)
            file = ImageFile(str(path), split, label_of(row, label_format))
            if files.setdefault((path, file.split), file) != file:
                raise InputError(f"{row.place}: {row.cells['path']} has a second label. Give each image one.")
    class_ids = {file.class_id for file in files.values() if file.class_id is not None}
    # In a folder's order, so that the splits depend neither on the rows' order nor on which form is given.
    return Listing(source, [files[key] for key in sorted(files)], class_ids, progress)


def has_labels(row: Row) -> bool:
    return bool(row.cells.keys() - {"path", "split"})


def _path(row: Row, folder: Path) -> Path:
    if not (written := row.cells.get("path")) or "\0" in written:
        raise InputError(f"{row.place} has no path. Add it, or remove the line.")
    # The manifest may come from another system than the files, with its slashes and its form of accents.
    slashed = written.replace("\\", "/")
    forms = (written, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    return next((folder / form for form in forms if os.path.exists(folder / form)), folder / written)  # noqa: PTH110


def split_of(row: Row, default: str, names: Mapping[str, str] = SPLIT_NAMES) -> str:
    if (split := row.cells.get("split", default).lower()) not in names:
        raise InputError(f"{row.place}: the split is train, val or test, not '{split}'.")
    return names[split]


def label_of(row: Row, label_format: LabelFormat) -> str | None:
    if not has_labels(row):
        return None
    if "label" not in row.cells:
        cells = {name: row.cells.get(f"output {index}") for index, name in enumerate(label_format.names)}
        if missing := [name for name, cell in cells.items() if cell is None]:
            raise InputError(f"{row.place} has no column for the output {missing[0]}. Add it.")
        return label_format.from_columns(list(map(str, cells.values())), row.place)
    if label_format.has_vectors:
        return label_format.from_cell(row.cells["label"], row.place)
    if BLANK.fullmatch(tidy(label := row.cells["label"])):
        raise InputError(f"{row.place} has no label. Label every image, or remove the column.")
    if has_control_characters(label):
        raise InputError(f"{row.place}: the label {label!r} holds a control character. Remove it.")
    return label
