"""Data parallelism: of `size` processes, each takes every `size`-th image."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.utils.data import Dataset, Subset

T = TypeVar("T")
Rows = TypeVar("Rows", Tensor, range)


@dataclass(frozen=True)
class ProcessGroup:
    """The collective operations, which every process must call in the same order."""

    rank: int = 0
    size: int = 1

    def shard(self, rows: Rows) -> Rows:
        return rows[self.rank :: self.size]

    def shard_images(self, images: Dataset[T]) -> Dataset[T]:
        return Subset(images, self.shard(range(len(images))))  # type: ignore[arg-type]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the processes, in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def all_gather(self, rows: Tensor) -> Tensor:
        """The inverse of `shard`."""
        if self.size == 1:
            return rows
        count = int(self.all_reduce(torch.tensor(len(rows))))
        padded = rows.new_zeros(-(-count // self.size), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(parts, padded)
        return torch.stack(parts, dim=1).flatten(0, 1)[:count]

    def broadcast(self, value: T) -> T:
        """The first process's value. It travels as a pickle, as torch's own object collectives do."""
        if self.size == 1:
            return value
        buffer = io.BytesIO()
        if self.rank == 0:
            torch.save(value, buffer)
        length = torch.tensor(buffer.tell())
        distributed.broadcast(length, 0)
        payload = buffer.getbuffer() if self.rank == 0 else bytearray(int(length))
        distributed.broadcast(torch.frombuffer(payload, dtype=torch.uint8), 0)
        if self.rank == 0:
            return value
        return torch.load(io.BytesIO(payload), _on_own_device, weights_only=False)

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


SINGLE_PROCESS = ProcessGroup()
_CURRENT = ContextVar("process_group", default=SINGLE_PROCESS)


def _on_own_device(storage: Any, place: str) -> Any:
    return storage.cuda() if place.startswith("cuda") else storage


def current_group() -> ProcessGroup:
    """The group of the collective job that is running. Outside such a job it has one process."""
    return _CURRENT.get()
