"""Temporary folders."""

import errno
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir, mkdtemp

from vitprune.core.errors import VitpruneError
from vitprune.core.text import storable

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ScratchFolder:
    """A folder that lasts as long as this object. A `TemporaryDirectory` would warn when it ends."""

    def __init__(self) -> None:
        with writing_scratch():
            self.name = mkdtemp()
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)


@contextmanager
def writing_scratch() -> Iterator[None]:
    """A context that writes to the temporary folder, and so blames that for a lack of room."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise VitpruneError(
            f"Cannot write to the temporary folder {gettempdir()}: {error.strerror}. "
            "Free some space there, or name another folder in TMPDIR."
        ) from error


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with writing_scratch(), TemporaryDirectory() as folder:
        yield Path(folder)


@contextmanager
def utf8_path(path: Path) -> Iterator[Path]:
    """The path, through a link if its folder's name is no UTF-8. Libraries in C++ and Rust take no other."""
    if storable(str(path.parent)) == str(path.parent):
        yield path
        return
    with TemporaryDirectory() as folder:
        (link := Path(folder, "link")).symlink_to(path.parent.absolute())
        yield link / path.name
