"""Image files with their classes and splits, whether a folder, a manifest or shards list them."""

import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from timm.utils.misc import natural_key

from vitprune.core.progress import Progress
from vitprune.core.text import storable
from vitprune.inputs.checking import ImageFile, Inspector, Stream
from vitprune.inputs.images import Example
from vitprune.inputs.splits import Splits, copy_groups, make_splits

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
}
# Up to this many files, every one is decoded before the work starts.
MAX_CHECKED_AT_ONCE = 10_000
# Of more, this many in each split. The rest are checked when they are first read.
CHECKED_AHEAD = 2_000


class Listing:
    """The images by split. Without splits, all are `train`. `class_ids` may name classes without a file.

    The classes are put in natural order, unless `is_ordered`.
    """

    def __init__(
        self,
        source: Path,
        files: Sequence[ImageFile],
        class_ids: Collection[str],
        progress: Progress,
        is_ordered: bool = False,
    ) -> None:
        # macOS stores an accent apart from its letter, so two machines may spell a class two ways.
        spelling = {_composed(name): storable(name) for name in sorted(class_ids, key=len, reverse=True)}
        self.source = source
        in_order = sorted(spelling.values(), key=lambda name: (natural_key(name), name))
        self.class_ids = tuple(class_ids if is_ordered else in_order)
        self._inspector, self._is_large = Inspector(source, progress), len(files) > MAX_CHECKED_AT_ONCE
        self._files: dict[str, list[ImageFile]] = {"train": [], "val": [], "test": []}
        for file in files:
            class_id = None if file.class_id is None else spelling[_composed(file.class_id)]
            spelled = file if class_id == file.class_id else replace(file, class_id=class_id)
            self._files[file.split].append(spelled)
        if not self._is_large:
            readable = self._inspector.filter_readable(
                [file for part in self._files.values() for file in part]
            )
            self._files = {split: [file for file in readable if file.split == split] for split in self._files}
            self._inspector.note_skipped()
        self.examples: Mapping[str, list[Example]] = _Readable(self._files, self._inspector)

    def split(self, groups_copies: bool = False) -> Splits:
        """With `groups_copies`, copies stay in one split, unless the data is too large to decode first."""
        inspector = self._inspector

        def groups(files: Sequence[ImageFile]) -> Sequence[int]:
            is_grouped = groups_copies and not self._is_large
            return copy_groups(list(map(inspector.example, files))) if is_grouped else range(len(files))

        parts = make_splits(str(self.source), **self._files, groups=groups)
        calibration, selection, test = (
            Stream(inspector.filter_readable(part, CHECKED_AHEAD), inspector)
            if self._is_large
            else list(map(inspector.example, part))
            for part in parts
        )
        inspector.note_skipped()
        name = storable(self.source.resolve().name)
        return Splits(name, self.class_ids, calibration, selection, test, inspector.skipped)


class _Readable(Mapping[str, list[Example]]):
    """Each split's readable images. A split is checked only when it is asked for."""

    def __init__(self, files: Mapping[str, Sequence[ImageFile]], inspector: Inspector) -> None:
        self._files, self._inspector = files, inspector

    def __getitem__(self, split: str) -> list[Example]:
        readable = self._inspector.filter_readable(self._files[split])
        self._inspector.note_skipped()
        return list(map(self._inspector.example, readable))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
