"""Image folders: one subfolder for each class, with or without split folders above them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from timm.utils.misc import natural_key

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.inputs.images import Example, read_image
from vitprune.inputs.splits import Splits, make_splits

EXTENSIONS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


@dataclass(frozen=True)
class Listing:
    """The readable images by split. Those of a folder without split folders count as `train`."""

    examples: dict[str, list[Example]]
    class_ids: tuple[str, ...]
    skipped: tuple[str, ...]


def read_folder(root: Path, progress: Progress) -> Splits:
    listing = list_folder(root, progress)
    calibration, selection, test = make_splits(str(root), **listing.examples)
    return Splits(root.resolve().name, listing.class_ids, calibration, selection, test, listing.skipped)


def list_folder(root: Path, progress: Progress) -> Listing:
    if not root.is_dir():
        fault = "is a file" if root.exists() else "does not exist"
        raise InputError(
            f"--data {root} {fault}. Give a folder of images, with one subfolder for each class."
        )
    files = [(split, *entry) for folder, split in _split_folders(root) for entry in _labelled_files(folder)]
    if not files:
        raise InputError(f"--data {root} holds no images. vitprune reads {', '.join(EXTENSIONS)}.")
    _check_all_or_none_labelled([(path, class_id) for _, path, class_id in files])

    examples: dict[str, list[Example]] = {"train": [], "val": [], "test": []}
    skipped = []
    for split, path, class_id in progress.track("Checking images", files):
        try:
            read_image(path)
        except InputError:
            skipped.append(str(path))
        else:
            examples[split].append(Example(partial(read_image, path), class_id))
    # An empty class keeps its place, or every class after it would shift against the model's outputs.
    labelled = files[0][2] is not None
    class_ids = {
        entry.name for folder, _ in _split_folders(root) for entry in _visible(folder) if entry.is_dir()
    }
    return Listing(examples, tuple(sorted(class_ids, key=_class_order)) if labelled else (), tuple(skipped))


def _class_order(class_id: str) -> tuple[object, ...]:
    return natural_key(class_id), class_id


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


def _labelled_files(folder: Path) -> list[tuple[Path, str | None]]:
    paths = _images_under(folder)
    return [(path, None if path.parent == folder else path.relative_to(folder).parts[0]) for path in paths]


def _check_all_or_none_labelled(files: list[tuple[Path, str | None]]) -> None:
    loose = [path for path, class_id in files if class_id is None]
    if 0 < len(loose) < len(files):
        raise InputError(
            f"{loose[0]} lies outside the class folders ({len(loose)} such images in all). "
            "Move them into their classes, or out of --data."
        )


def _images_under(folder: Path) -> list[Path]:
    images = []
    for entry in _visible(folder):
        if entry.is_dir():
            images += _images_under(entry)
        elif entry.suffix.lower() in EXTENSIONS:
            images.append(entry)
    return images


def _visible(folder: Path) -> list[Path]:
    try:
        return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    except OSError as error:
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from error
