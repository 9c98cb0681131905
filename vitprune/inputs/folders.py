"""Image folders: one subfolder for each class, with or without split folders above them."""

from pathlib import Path

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.inputs.listing import SPLIT_NAMES, ImageFile, Listing, check_files

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".jp2", ".ppm", ".pgm", ".pbm", ".pnm"),
)
# Pillow reads these only with a plugin. They are listed all the same, to be named as skipped.
PLUGIN_EXTENSIONS = (".heic", ".heif")


def list_folder(root: Path, progress: Progress) -> Listing:
    folders = _split_folders(root)
    files = [file for folder, split in folders for file in _labelled_files(folder, split)]
    if not files:
        raise InputError(f"--data {root} holds no images. vitprune reads {', '.join(EXTENSIONS)}.")
    _check_all_or_none_labelled(files)
    # An empty class keeps its place, or every class after it would shift against the model's outputs.
    class_ids = {entry.name for folder, _ in folders for entry in _visible(folder) if entry.is_dir()}
    return check_files(root, files, () if files[0].class_id is None else class_ids, progress)


def _split_folders(root: Path) -> list[tuple[Path, str]]:
    folders = [entry for entry in _visible(root) if entry.is_dir()]
    splits = [
        (folder, SPLIT_NAMES[folder.name.lower()]) for folder in folders if folder.name.lower() in SPLIT_NAMES
    ]
    others = [
        folder for folder in folders if folder.name.lower() not in SPLIT_NAMES and _images_under(folder)
    ]
    if not others:
        return splits or [(root, "train")]
    # A lone "train" of bare images among other folders is a class: the vehicle.
    if len(splits) <= 1 and not any(entry.is_dir() for folder, _ in splits for entry in _visible(folder)):
        return [(root, "train")]
    raise InputError(
        f"--data {root} has the split folder {splits[0][0].name} beside {others[0].name}, which is none. "
        f"Move {others[0].name} away, or rename it to train, val or test."
    )


def _labelled_files(folder: Path, split: str) -> list[ImageFile]:
    return [
        ImageFile(path, split, None if path.parent == folder else path.relative_to(folder).parts[0])
        for path in _images_under(folder)
    ]


def _check_all_or_none_labelled(files: list[ImageFile]) -> None:
    loose = [file.path for file in files if file.class_id is None]
    if 0 < len(loose) < len(files):
        raise InputError(
            f"{loose[0]} lies outside the class folders ({len(loose)} such images in all). "
            "Move them into their classes, or out of --data."
        )


def _images_under(folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} links back to {real}, which holds it. Remove that link.")
    images = []
    for entry in _visible(folder):
        if entry.is_dir():
            images += _images_under(entry, (*above, real))
        elif entry.suffix.lower() in EXTENSIONS + PLUGIN_EXTENSIONS:
            images.append(entry)
    return images


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from error
