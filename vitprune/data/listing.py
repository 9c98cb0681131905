"""Image files with their classes and splits, whether a folder, a manifest or shards list them."""

import json
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from timm.utils.misc import natural_key

from vitprune.core.progress import SILENT, Progress
from vitprune.core.text import storable
from vitprune.data.checking import ImageFile, Inspector, Stream
from vitprune.data.images import Example
from vitprune.data.splits import Splits, copy_groups, make_splits

# The words that Hugging Face's `datasets` library takes for each split.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
# Up to this many files, every one is decoded before the work starts.
MAX_CHECKED_AT_ONCE = 10_000
# Of more, this many in each split. The rest are checked when they are first read.
CHECKED_AHEAD = 2_000


def split_names(words: Iterable[str]) -> dict[str, str]:
    """Returns the split of each word. Beside a test split, `eval` means validation, as trainers use it."""
    has_test = not {"test", "testing"}.isdisjoint(word.lower() for word in words)
    return SPLIT_NAMES | (dict.fromkeys(("eval", "evaluation"), "val") if has_test else {})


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
        self.source, self._progress, self._is_ordered = source, progress, is_ordered
        self._root = str((source if source.is_dir() else source.parent) / "_")[:-1]
        in_order = sorted(spelling.values(), key=lambda name: (natural_key(name), name))
        self.class_ids = tuple(class_ids if is_ordered else in_order)
        self._inspector, self._is_large = Inspector(source, progress), len(files) > MAX_CHECKED_AT_ONCE
        self._listed: dict[str, list[ImageFile]] = {"train": [], "val": [], "test": []}
        for file in files:
            class_id = None if file.class_id is None else spelling[_composed(file.class_id)]
            spelled = file if class_id == file.class_id else replace(file, class_id=class_id)
            self._listed[file.split].append(spelled)

    def examples(self, split: str) -> list[Example]:
        """Returns a split's readable images. A large data set's other splits stay unchecked."""
        readable = self._inspector.filter_readable(self._files[split])
        self._inspector.note_skipped()
        return list(map(self._inspector.example, readable))

    @cached_property
    def _files(self) -> dict[str, list[ImageFile]]:
        """Each split's files. Unless they are very many, all are decoded, and the damaged ones left out."""
        if self._is_large:
            return self._listed
        readable = self._inspector.filter_readable([file for part in self._listed.values() for file in part])
        self._inspector.note_skipped()
        return {split: [file for file in readable if file.split == split] for split in self._listed}

    def split(self, earlier: str = "") -> Splits:
        """Returns the three splits. Where one is carved out of another, copies stay together.

        Args:
            earlier: The `arrangement` that a resumed run began with. It still holds if some files have gone.
        """
        inspector, name = self._inspector, storable(self.source.resolve().name)
        parts = self._arranged(earlier) or make_splits(
            str(self.source), **self._files, groups=self._copy_groups
        )
        if self._is_large:
            parts = tuple(inspector.filter_readable(part, CHECKED_AHEAD) for part in parts)
        calibration, selection, test = (Stream(part, inspector) for part in parts)
        inspector.note_skipped()
        return Splits(
            name,
            self.class_ids,
            calibration if self._is_large else list(calibration),
            selection if self._is_large else list(selection),
            # No other image may stand in for a test image.
            test if self._is_large else list(map(inspector.example, parts[2])),
            inspector.skipped,
            is_ordered=self._is_ordered,
            may_be_seen=not (self._files["val"] or self._files["test"]),
            holds_out_selection=bool(self._files["val"] or not self._files["test"]),
            arrangement=json.dumps(
                [[(*self._key(each), inspector.digest(each)) for each in part] for part in parts]
            ),
        )

    def _copy_groups(self, files: Sequence[ImageFile]) -> Sequence[int]:
        """Every image must be decoded for this. Of a large set, the signatures are then dropped again."""
        inspector = Inspector(self.source, SILENT) if self._is_large else self._inspector
        for file in self._progress.track("Looking for copies", files):
            inspector.is_readable(file)
        return copy_groups(list(map(inspector.example, files)))

    def _arranged(self, arrangement: str) -> tuple[Sequence[ImageFile], ...]:
        """Returns the earlier splits, or none if the data has gained files, or has lost most."""
        parts = json.loads(arrangement or "[]")
        present = {self._key(file): file for files in self._files.values() for file in files}
        digests = {(path, class_id): digest for part in parts for path, class_id, digest in part}
        added = (file for key, file in present.items() if key not in digests)
        if not parts or 2 * len(present) < len(digests) or any(map(self._inspector.is_readable, added)):
            return ()
        for path, class_id in digests.keys() - present.keys():
            present[path, class_id] = gone = ImageFile(self._root + path, "train", class_id)
            self._inspector.remember(gone, digests[path, class_id])
        return tuple([present[path, class_id] for path, class_id, _ in part] for part in parts)

    def _key(self, file: ImageFile) -> tuple[str, str | None]:
        return file.path.removeprefix(self._root), file.class_id


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)
