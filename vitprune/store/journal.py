"""The journal: the results that an unfinished run has computed so far.

A resumed run starts from the top with the same seed, and finds each expensive result here instead of
computing it. So no stage needs to know where the run was stopped.
"""

import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from vitprune.core.digest import digest
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.scratch import utf8_path
from vitprune.core.storage import (
    FORMAT_VERSION,
    SCRATCH_PREFIX,
    as_fields,
    atomic_path,
    check_version,
    coerce,
    to_json,
)
from vitprune.store.run_folder import UNFINISHED

T = TypeVar("T")
Tensors = dict[str, Tensor]

# The key of the list of each split's files.
ARRANGEMENT = "arrangement"


def plan_key(plan: Plan) -> str:
    """A plan in a journal's key. `str` only counts widths and precisions, and so is not unique for those."""
    return to_json(plan) if plan.is_joint else str(plan)


def text_tensor(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def tensor_text(tensor: Tensor) -> str:
    return tensor.numpy().tobytes().decode()


class Journal:
    """A cache of tensors in a run's `unfinished/` folder. Until it is opened, it keeps nothing."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self._lock: FileLock | None = None

    def open(self, run: Path) -> None:
        """Takes the run's folder for this process alone. The system frees it if the process dies."""
        if self.folder:
            return
        folder = run / UNFINISHED
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(folder / "lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another process is writing the run in {run}. Wait for it, or choose a new --out."
            ) from None
        self.folder = folder
        for half_written in list(run.rglob(f"{SCRATCH_PREFIX}*")):
            shutil.rmtree(half_written, ignore_errors=True)

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def discard(self) -> None:
        self.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder = None

    def has(self, key: str) -> bool:
        return bool(self.folder and self._path(key).exists())

    def recall(self, key: str) -> Tensors | None:
        """An entry that a loss of power has damaged counts as absent."""
        return _read(self._path(key)) if self.has(key) else None

    def keep(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self.folder:
            copies = {
                name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()
            }
            with atomic_path(self._path(key)) as scratch:
                scratch.write_bytes(save(copies, {"format_version": str(FORMAT_VERSION)}))

    def once(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        tensors = self.recall(key)
        if tensors is None:
            self.keep(key, tensors := compute())
        return tensors

    def record_once(self, key: str, kind: type[T], compute: Callable[[], T]) -> T:
        """`once` for a dataclass, which is kept as the bytes of its JSON."""
        if stored := self.recall(key):
            return coerce(kind, json.loads(tensor_text(stored["json"])))
        self.keep(key, {"json": text_tensor(json.dumps(as_fields(record := compute())))})
        return record

    def records(self, word: str) -> list[Any]:
        """Returns the fields of every record whose key begins with this word, the oldest first."""
        paths = sorted(self.folder.glob(f"{word}-*") if self.folder else (), key=os.path.getmtime)
        return [json.loads(tensor_text(each["json"])) for each in map(_read, paths) if each]

    def _path(self, key: str) -> Path:
        assert self.folder
        return self.folder / f"{key.split()[0]}-{digest(key.encode())}.safetensors"


def _read(path: Path) -> Tensors | None:
    try:
        with utf8_path(path) as opened, safe_open(opened, "pt") as file:
            version = (file.metadata() or {}).get("format_version", "")
            check_version(path, int(version) if version.isdigit() else None)
            return {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except SafetensorError:
        return None


def recall_text(run: Path, key: str) -> str:
    """Returns a text that a run's journal keeps, if it does. Any process may read it, without the lock."""
    journal = Journal()
    journal.folder = run / UNFINISHED
    return tensor_text(stored["text"]) if (stored := journal.recall(key)) else ""
