"""Finding the damaged files among the images: all at once, or as each is first read."""

import hashlib
import json
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, overload

from PIL import Image

from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.core.text import storable
from vitprune.data.copies import Signature
from vitprune.data.images import DeepRange, Example, Member, comparable, deep_range, read_image

FILES_NAMED = 5
TITLE = "Checking images"


@dataclass(frozen=True, slots=True)
class ImageFile:
    """All that stays in memory of an image. Of one in a shard, `path` is the shard's and then its own."""

    path: str
    split: str
    class_id: str | None
    member: Member | None = None


class SkippedFiles(Sequence[str]):
    """Why each damaged file was skipped. It is kept in a file, to which the forked readers append too."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, reason: str) -> None:
        self._file.write(json.dumps(reason).encode() + b"\n")

    def __len__(self) -> int:
        return len(self._reasons())

    def __getitem__(self, index: Any) -> Any:
        return self._reasons()[index]

    def _reasons(self) -> list[str]:
        """Forked processes share the file's offset, so it is mapped and not read."""
        if not os.fstat(self._file.fileno()).st_size:
            return []
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return list(map(json.loads, dict.fromkeys(content[:].splitlines())))


class Inspector:
    """A cache of each decoded image's digest, and of each other file's read error."""

    def __init__(self, source: Path, progress: Progress, flag: str = "--data") -> None:
        self._source, self._progress = f"{flag} {source}", progress
        self._digests: dict[ImageFile, str | None] = {}
        self._signatures: dict[ImageFile, Signature] = {}
        self._ranges: dict[ImageFile, DeepRange] = {}
        self._lost: set[ImageFile] = set()
        self.skipped = SkippedFiles()
        self._noted = 0

    def example(self, file: ImageFile, read: Callable[[], Image.Image] | None = None) -> Example:
        read = read or partial(read_image, Path(file.path), file.member)
        return Example(
            read,
            file.class_id,
            storable(file.path),
            self.digest(file),
            self._signatures.get(file),
            self._ranges.get(file),
        )

    def digest(self, file: ImageFile) -> str:
        return self._digests.get(file) or ""

    def remember(self, file: ImageFile, digest: str) -> None:
        """Counts a file that has vanished as what it was when a resumed run began."""
        if digest:
            self._digests[file] = digest

    def read(self, file: ImageFile) -> Image.Image | None:
        """Returns the decoded image, or None if the file is damaged or has vanished."""
        if file in self._lost or self._digests.get(file, "") is None:
            return None
        try:
            image = read_image(Path(file.path), file.member)
        except InputError as error:
            self._lost.add(file)
            self._digests.setdefault(file, None)
            self.skipped.append(storable(str(error)))
            return None
        if file not in self._digests:
            self._digests[file] = hashlib.sha1(comparable(image).tobytes(), usedforsecurity=False).hexdigest()
            if found := deep_range(image):
                self._ranges[file] = found
        return image

    def is_readable(self, file: ImageFile) -> bool:
        """Only a file that is checked gets a signature, so that a long training does not fill the memory."""
        if file not in self._digests and (image := self.read(file)) is not None:
            self._signatures[file] = Signature.of(comparable(image))
        return bool(self._digests[file])

    def filter_readable(self, files: Sequence[ImageFile], enough: int | None = None) -> list[ImageFile]:
        """The files, less the damaged ones that come before `enough` readable ones."""
        wanted = len(files) if enough is None else min(enough, len(files))
        readable: list[ImageFile] = []
        checked = 0
        with self._progress.task(TITLE, wanted) as advance:
            while len(readable) < wanted and checked < min(len(files), 2 * wanted + 1):
                if self.is_readable(files[checked]):
                    readable.append(files[checked])
                    advance(1)
                checked += 1
        if 2 * len(readable) < checked:
            among = "the" if checked == len(files) else "the first"
            raise InputError(
                f"{checked - len(readable)} of {among} {checked} images of {self._source} "
                f"cannot be read. {self.skipped[0]}"
            )
        return [*readable, *files[checked:]]

    def forget(self, files: Sequence[ImageFile]) -> None:
        """Has those that were readable checked again, for one may have vanished since."""
        for file in files:
            if self._digests.get(file):
                del self._digests[file]

    def note_skipped(self, most: float = float("inf")) -> None:
        """Names the files that were skipped since the last note, until `most` have been."""
        if (new := self.skipped[self._noted :]) and self._noted < most:
            count = f"{len(new)} more" if self._noted else len(new)
            more = " ..." if len(new) > FILES_NAMED else ""
            self._progress.note(f"Skipped {count} unreadable image(s). {' '.join(new[:FILES_NAMED])}{more}")
            self._noted = len(self.skipped)


class Stream(Sequence[Example]):
    """A split whose files may turn out to be damaged, or vanish, after the work has started.

    Its length and labels are relied on by then, so such a file yields its place to another of its class.
    No figure may count an image twice: test only the `readable_places`.
    """

    def __init__(self, files: Sequence[ImageFile], inspector: Inspector) -> None:
        self._files, self._inspector, self._lost = files, inspector, set[int]()

    def __len__(self) -> int:
        return len(self._files)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Stream": ...
    def __getitem__(self, index: int | slice) -> "Example | Stream":
        if isinstance(index, slice):
            return Stream(self._files[index], self._inspector)
        return self._inspector.example(self._files[index], partial(self._read, index))

    def readable_places(self) -> list[int]:
        self._inspector.forget(self._files)
        readable = set(self._inspector.filter_readable(self._files))
        self._inspector.note_skipped()
        return [place for place, file in enumerate(self._files) if file in readable]

    def _read(self, index: int) -> Image.Image:
        file = self._files[index]
        if (image := self._inspector.read(file)) is not None:
            return image
        self._inspector.note_skipped(FILES_NAMED)
        self._lost.add(index)
        if 2 * len(self._lost) > len(self) > FILES_NAMED:
            raise InputError(
                f"Most of a split's images can no longer be read, such as {storable(file.path)}. "
                "Put them back, and add --resume."
            )
        # From the far end, which a run that takes only the first images never reaches.
        others = (self._files[(-1 - index - step) % len(self)] for step in range(len(self)))
        for other in others:
            if other.class_id == file.class_id and (image := self._inspector.read(other)) is not None:
                return image
        raise InputError(
            f"Neither {storable(file.path)} nor any other image of its class in that split can be read. "
            "Replace or remove them."
        )
