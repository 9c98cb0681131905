"""Opening what `--storage` names: an Optuna journal file, or a PostgreSQL database."""

import importlib.util
import json
import mmap
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import optuna
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock
from sqlalchemy.exc import IntegrityError, ProgrammingError, SQLAlchemyError

from vitprune.core.errors import InputError, VitpruneError, first_line
from vitprune.core.secrets import without_password

SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")
# A single letter before a colon is a drive on Windows.
MISTYPED_ADDRESS = re.compile(r"^[\w+]{2,}:|^postgres\w*//|:.*@|(?i:password|host|dbname|user)\s*=")
CONNECT_SECONDS, OPENING_TRIES = 10, 5


def open_storage(location: str) -> BaseStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    if "://" not in location and MISTYPED_ADDRESS.search(location):
        # It is not quoted, since a password may stand anywhere in it.
        raise InputError(
            "--storage looks like a database's address, which must read "
            "postgresql://USER@HOST:PORT/DATABASE. "
            "For a journal file, choose a name without a colon, = or @."
        )
    with reported(location, InputError):
        return _database(location) if "://" in location else _journal(Path(location))


@contextmanager
def reported(location: str, kind: type[VitpruneError] = VitpruneError) -> Iterator[None]:
    """The cause is not chained, for a driver's error may quote the password."""
    try:
        yield
    except (SQLAlchemyError, StorageInternalError, OSError) as error:
        cause = without_password(first_line(getattr(error, "orig", None) or error.__cause__ or error))
        raise kind(
            f"--storage {without_password(location)} cannot be used: {cause}. "
            "Check that it is there, and that this user may write to it."
        ) from None


def _journal(path: Path) -> BaseStorage:
    # Optuna would append to any file.
    if path.exists():
        with path.open("rb") as file:
            if not b'{"op_code"'.startswith(file.read(10)):
                raise InputError(f"--storage {path} is not an Optuna journal. Name a new file.")
    # The default lock is a symlink, which Windows lets few users make.
    return JournalStorage(JournalFileBackend(str(path), _RepairingLock(str(path))))


class _RepairingLock(JournalFileOpenLock):
    """The lock of each write. It first cuts off a torn last line, which would spoil the one that follows."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._path = Path(path)

    def acquire(self) -> bool:
        is_acquired = super().acquire()
        try:
            self._repair()
        except OSError:
            self.release()
            raise
        return is_acquired

    def _repair(self) -> None:
        if not self._path.stat().st_size:
            return
        with self._path.open("r+b") as file:
            with mmap.mmap(file.fileno(), 0) as content:
                start = content.rfind(b"\n", 0, len(content) - 1) + 1
                line = content[start:]
            with suppress(ValueError):
                if line.endswith(b"\n") and json.loads(line):
                    return
            file.truncate(start)


def _database(url: str) -> BaseStorage:
    scheme, _, rest = url.partition("://")
    if scheme not in SCHEMES:
        raise InputError(f"--storage is a journal file or a postgresql:// URL, not a {scheme}:// URL.")
    if rest.count("@") > 1:
        raise InputError("--storage has more than one @. In a name or password, write it as %40.")
    if not importlib.util.find_spec("psycopg"):
        raise InputError('--storage with PostgreSQL needs its driver: pip install "psycopg[binary]".')

    def connect() -> BaseStorage:
        options = {"pool_pre_ping": True, "connect_args": {"connect_timeout": CONNECT_SECONDS}}
        try:
            return RDBStorage(f"postgresql+psycopg://{rest}", options)
        except ValueError:
            raise InputError("--storage must read postgresql://USER@HOST:PORT/DATABASE.") from None

    for _ in range(OPENING_TRIES - 1):
        try:
            return connect()
        # Workers that start together race to make the tables.
        except (IntegrityError, ProgrammingError, StorageInternalError):
            time.sleep(1)
    return connect()
