"""`--data`: a folder of images, a manifest, Parquet files or WebDataset shards."""

from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.data.folders import LISTED_EXTENSIONS, files_under, holds_images, list_folder
from vitprune.data.labels import LabelFormat, check_one_spelling
from vitprune.data.listing import Listing
from vitprune.data.manifests import has_labels, list_manifests, read_manifest
from vitprune.data.shards import find_shards, list_shards
from vitprune.data.tables import MissingColumnError

MANIFEST_EXTENSIONS = (".csv", ".tsv", ".txt", ".jsonl")
PARQUET_EXTENSIONS = (".parquet",)
METADATA_FILES = ("metadata.csv", "metadata.jsonl")


def list_images(data: Path, progress: Progress, label_format: LabelFormat = LabelFormat()) -> Listing:
    check_data(data)
    listing = _list(data, progress, label_format)
    if not label_format.has_vectors:
        check_one_spelling(listing.class_ids, label_format.names, data)
    return listing


def _list(data: Path, progress: Progress, label_format: LabelFormat) -> Listing:
    # Unpacked images often lie beside the archive that they came in.
    if not (data.is_dir() and holds_images(data)):
        if shards := find_shards(data):
            return list_shards(data, shards, progress)
        if shards := find_shards(data, PARQUET_EXTENSIONS):
            from vitprune.data.parquet import list_parquet

            return list_parquet(data, shards, label_format, progress)
    if data.is_dir():
        return _list_by_metadata(data, label_format, progress) or list_folder(data, progress)
    return list_manifests(data, {data: read_manifest(data, label_format, progress)}, label_format, progress)


def check_data(data: Path) -> None:
    is_manifest = data.is_file() and data.suffix.lower() in MANIFEST_EXTENSIONS
    if not (data.is_dir() or is_manifest or find_shards(data) or find_shards(data, PARQUET_EXTENSIONS)):
        fault = "is a file, but no .csv, .jsonl, .parquet or .tar" if data.exists() else "does not exist"
        raise InputError(
            f"--data {data} {fault}. Give a folder with one subfolder for each class, a manifest, "
            "Parquet files or WebDataset shards."
        )


def _list_by_metadata(folder: Path, label_format: LabelFormat, progress: Progress) -> Listing | None:
    """The Hub's `imagefolder` layout. None if no metadata file in the folder or its subfolders has labels."""
    found = (path for pattern in ("[mM]*", "[!.]*/[mM]*") for path in folder.glob(pattern))
    paths = [path for path in found if path.name.lower() in METADATA_FILES]
    tables = {}
    for path in sorted(paths):
        try:
            table = read_manifest(path, label_format, progress)
        # A file of this name may be about anything.
        except MissingColumnError:
            table = None
        if table and "path" in table.rows[0].cells and has_labels(table.rows[0]):
            tables[path] = table
        else:
            progress.note(f"{path} lacks the column file_name or label, and is not read.")
    if not tables:
        return None
    unlisted = sum(1 for _ in files_under(folder, LISTED_EXTENSIONS)) - sum(
        len(each.rows) for each in tables.values()
    )
    left_out = f" {unlisted} images have no row, and are left out." if unlisted > 0 else ""
    progress.note(f"The labels are those of {' and '.join(map(str, tables))}.{left_out}")
    return list_manifests(folder, tables, label_format, progress)
