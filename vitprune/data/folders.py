"""Image folders: one subfolder for each class, with or without split folders above them."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.data.checking import ImageFile
from vitprune.data.listing import Listing, split_names

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow reads these only with a plugin. They are listed all the same, to be named as skipped.
PLUGIN_EXTENSIONS = (".heic", ".heif")
LISTED_EXTENSIONS = EXTENSIONS + PLUGIN_EXTENSIONS
HIDDEN = (".", "__MACOSX")


def list_folder(root: Path, progress: Progress) -> Listing:
    folders = _split_folders(root)
    files = [file for folder, split in folders for file in _labelled_files(folder, split)]
    if not files:
        raise InputError(f"--data {root} holds no images. vitprune reads {', '.join(EXTENSIONS)}.")
    _check_all_or_none_labelled(files)
    # An empty class keeps its place, or every class after it would shift against the model's outputs.
    class_ids = {each.name for folder, _ in folders for each in _subfolders(folder)}
    return Listing(root, files, () if files[0].class_id is None else class_ids, progress)


def holds_images(folder: Path) -> bool:
    return any(files_under(folder, LISTED_EXTENSIONS))


def files_under(folder: Path, extensions: tuple[str, ...], above: tuple[Path, ...] = ()) -> Iterator[str]:
    """As strings, for a million `Path` objects take a minute and half a gigabyte."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} links back to {real}, which holds it. Remove that link.")
    prefix = str(folder / "_")[:-1]
    for name, is_folder in _visible(folder):
        if is_folder:
            yield from files_under(folder / name, extensions, (*above, real))
        elif name.lower().endswith(extensions):
            yield prefix + name


def _split_folders(root: Path) -> list[tuple[Path, str]]:
    folders = _subfolders(root)
    names = split_names(folder.name for folder in folders)
    splits = [(folder, names[folder.name.lower()]) for folder in folders if folder.name.lower() in names]
    others = (folder for folder in folders if folder.name.lower() not in names and holds_images(folder))
    if (other := next(others, None)) is None:
        return splits or [(root, "train")]
    # A lone "train" of bare images among other folders is a class: the vehicle.
    if len(splits) <= 1 and not any(_subfolders(folder) for folder, _ in splits):
        return [(root, "train")]
    raise InputError(
        f"--data {root} has the split folder {splits[0][0].name} beside {other.name}, which is none. "
        f"Move {other.name} away, or rename it to train, val or test."
    )


def _labelled_files(folder: Path, split: str) -> Iterator[ImageFile]:
    start = len(str(folder / "_")) - 1
    for path in files_under(folder, LISTED_EXTENSIONS):
        first, separator, _ = path[start:].partition(os.sep)
        yield ImageFile(path, split, sys.intern(first) if separator else None)


def _check_all_or_none_labelled(files: list[ImageFile]) -> None:
    loose = [file.path for file in files if file.class_id is None]
    if 0 < len(loose) < len(files):
        raise InputError(
            f"{loose[0]} lies outside the class folders ({len(loose)} such images in all). "
            "Move them into their classes, or out of --data."
        )


def _subfolders(folder: Path) -> list[Path]:
    return [folder / name for name, is_folder in _visible(folder) if is_folder]


def _visible(folder: Path) -> list[tuple[str, bool]]:
    """Each name, and whether it is a folder. Only a link costs a further call to the file system."""
    try:
        with os.scandir(folder) as entries:
            return sorted(
                (entry.name, Path(entry).is_dir() if entry.is_symlink() else entry.is_dir())
                for entry in entries
                if not entry.name.startswith(HIDDEN)
            )
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from error
