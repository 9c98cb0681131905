"""Image files with their classes and splits, whether a folder or a manifest lists them."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from timm.utils.misc import natural_key

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.inputs.images import Example, read_image
from vitprune.inputs.splits import Splits, make_splits

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}


@dataclass(frozen=True)
class ImageFile:
    path: Path
    split: str
    class_id: str | None


@dataclass(frozen=True)
class Listing:
    """The readable images by split, and why each other file was skipped. Without splits, all are `train`."""

    source: Path
    examples: dict[str, list[Example]]
    class_ids: tuple[str, ...]
    skipped: tuple[str, ...]

    def split(self) -> Splits:
        calibration, selection, test = make_splits(str(self.source), **self.examples)
        name = printable(self.source.resolve().name)
        return Splits(name, self.class_ids, calibration, selection, test, self.skipped)


def check_files(
    source: Path, files: Sequence[ImageFile], class_ids: Iterable[str], progress: Progress
) -> Listing:
    """Decodes every image once. `class_ids` may name classes that have no file."""
    # macOS stores an accent apart from its letter, so splits from two machines may spell a class two ways.
    spelling = {_composed(name): printable(name) for name in sorted(class_ids, key=len, reverse=True)}
    examples: dict[str, list[Example]] = {"train": [], "val": [], "test": []}
    skipped = []
    for file in progress.track("Checking images", files):
        try:
            digest = hashlib.sha1(read_image(file.path).tobytes(), usedforsecurity=False).hexdigest()
        except InputError as error:
            skipped.append(printable(str(error)))
            continue
        class_id = None if file.class_id is None else spelling[_composed(file.class_id)]
        examples[file.split].append(
            Example(partial(read_image, file.path), class_id, printable(str(file.path)), digest)
        )
    if len(skipped) > len(files) / 2:
        raise InputError(
            f"{len(skipped)} of the {len(files)} images of --data {source} cannot be read. {skipped[0]}"
        )
    ordered = sorted(spelling.values(), key=lambda name: (natural_key(name), name))
    return Listing(source, examples, tuple(ordered), tuple(skipped))


def printable(name: str) -> str:
    """A file name may hold bytes that are no UTF-8, and that no JSON file or terminal takes."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
