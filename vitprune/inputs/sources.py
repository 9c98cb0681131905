"""`--data`: a folder of images, a manifest, or WebDataset shards."""

from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.inputs.folders import holds_images, list_folder
from vitprune.inputs.listing import Listing
from vitprune.inputs.manifests import list_manifest
from vitprune.inputs.shards import find_shards, list_shards

MANIFEST_EXTENSIONS = (".csv", ".tsv", ".txt")


def list_images(data: Path, progress: Progress) -> Listing:
    # Unpacked images often lie beside the archive that they came in.
    if not (data.is_dir() and holds_images(data)) and (shards := find_shards(data)):
        return list_shards(data, shards, progress)
    if data.is_dir():
        return list_folder(data, progress)
    if data.is_file() and data.suffix.lower() in MANIFEST_EXTENSIONS:
        return list_manifest(data, progress)
    fault = "is a file, but no .csv or .tar" if data.exists() else "does not exist"
    raise InputError(
        f"--data {data} {fault}. Give a folder with one subfolder for each class, a CSV manifest, "
        "or WebDataset shards."
    )
