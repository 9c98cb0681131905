"""`--data`: a folder of images, or a manifest."""

from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.inputs.folders import list_folder
from vitprune.inputs.listing import Listing
from vitprune.inputs.manifests import list_manifest

MANIFEST_EXTENSIONS = (".csv", ".tsv", ".txt")
FILES_NAMED = 5


def list_images(data: Path, progress: Progress) -> Listing:
    if data.is_dir():
        listing = list_folder(data, progress)
    elif data.is_file() and data.suffix.lower() in MANIFEST_EXTENSIONS:
        listing = list_manifest(data, progress)
    else:
        fault = "is a file, but no .csv" if data.exists() else "does not exist"
        raise InputError(
            f"--data {data} {fault}. Give a folder with one subfolder for each class, or a CSV manifest."
        )
    if skipped := listing.skipped:
        more = " ..." if len(skipped) > FILES_NAMED else ""
        progress.note(f"Skipped {len(skipped)} unreadable image(s). {' '.join(skipped[:FILES_NAMED])}{more}")
    return listing
