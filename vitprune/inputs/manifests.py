"""A CSV manifest: one row for each image, with its path and, if known, its label and its split."""

import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.inputs.checking import ImageFile
from vitprune.inputs.listing import SPLIT_NAMES, Listing
from vitprune.inputs.tables import Columns, Row, read_table, tidy

COLUMNS: Columns = {
    "path": ("file", "file_name", "file_path", "image", "image_path"),
    "label": ("class", "class_name", "category", "target"),
    "split": ("set", "subset"),
}
# How spreadsheets, pandas and databases write a missing or failed value. "None" may well be a class.
BLANK = re.compile(r"|#?n/a|nan|null|#[a-z/0]+[!?]", re.IGNORECASE)


def list_manifest(manifest: Path, progress: Progress) -> Listing:
    table = read_table(manifest, COLUMNS, optional=("label", "split"))
    if table.unread_columns:
        progress.note(
            f"{manifest} has columns that are not read: {', '.join(table.unread_columns)}. "
            f"Those that are read are named {', '.join(COLUMNS)}."
        )
    files: dict[tuple[Path, str], ImageFile] = {}
    for row in table.rows:
        path = _path(row, manifest.parent)
        file = ImageFile(str(path), _split(row), _label(row))
        if files.setdefault((path, file.split), file) != file:
            raise InputError(f"{row.place}: {row.cells['path']} has a second label. Give each image one.")
    class_ids = {file.class_id for file in files.values() if file.class_id is not None}
    _check_one_spelling(class_ids, manifest)
    # In a folder's order, so that the splits depend neither on the rows' order nor on which form is given.
    return Listing(manifest, [files[key] for key in sorted(files)], class_ids, progress)


def _path(row: Row, folder: Path) -> Path:
    if not (written := row.cells["path"]) or "\0" in written:
        raise InputError(f"{row.place} has no path. Add it, or remove the line.")
    # The manifest may come from another system than the files, with its slashes and its form of accents.
    slashed = written.replace("\\", "/")
    forms = (written, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
    return next((folder / form for form in forms if os.path.exists(folder / form)), folder / written)  # noqa: PTH110


def _split(row: Row) -> str:
    if (split := row.cells.get("split", "train").lower()) not in SPLIT_NAMES:
        raise InputError(f"{row.place}: the split is train, val or test, not '{split}'.")
    return SPLIT_NAMES[split]


def _label(row: Row) -> str | None:
    if "label" not in row.cells:
        return None
    if BLANK.fullmatch(label := tidy(row.cells["label"])):
        raise InputError(f"{row.place} has no label. Label every image, or remove the column.")
    if any(unicodedata.category(character) == "Cc" for character in label):
        raise InputError(f"{row.place}: the label {label!r} holds a control character. Remove it.")
    return label


def _check_one_spelling(class_ids: Iterable[str], manifest: Path) -> None:
    """Letters that differ in case may be two classes, but words that do are one, typed twice."""
    spellings: dict[str, str] = {}
    for name in sorted(class_ids):
        if len(name) > 1 and (other := spellings.setdefault(name.lower(), name)) != name:
            raise InputError(f"{manifest} has the labels '{other}' and '{name}'. Spell each class one way.")
