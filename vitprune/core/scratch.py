"""Temporary folders."""

import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from vitprune.core.text import storable


class ScratchFolder:
    """A folder that lasts as long as this object. A `TemporaryDirectory` would warn when it ends."""

    def __init__(self) -> None:
        self.name = mkdtemp()
        weakref.finalize(self, shutil.rmtree, self.name, ignore_errors=True)


@contextmanager
def utf8_path(path: Path) -> Iterator[Path]:
    """The path, through a link if its folder's name is no UTF-8. Libraries in C++ and Rust take no other."""
    if storable(str(path.parent)) == str(path.parent):
        yield path
        return
    with TemporaryDirectory() as folder:
        (link := Path(folder, "link")).symlink_to(path.parent.absolute())
        yield link / path.name
