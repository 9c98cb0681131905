"""Processes that share one job. Of `size` processes, each takes every `size`-th image."""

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
class Team:
    """Every process must make the same calls in the same order. Alone, each call returns what it is given."""

    rank: int = 0
    size: int = 1

    def mine(self, rows: Rows) -> Rows:
        return rows[self.rank :: self.size]

    def my_images(self, images: Dataset[T]) -> Dataset[T]:
        return Subset(images, self.mine(range(len(images))))  # type: ignore[arg-type]

    def summed(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gathered(self, rows: Tensor) -> Tensor:
        """Undoes `mine`."""
        if self.size == 1:
            return rows
        count = int(self.summed(torch.tensor(len(rows))))
        padded = rows.new_zeros(-(-count // self.size), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(parts, padded)
        return torch.stack(parts, dim=1).flatten(0, 1)[:count]

    def led(self, value: T) -> T:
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
    def working(self) -> Iterator[None]:
        token = _AT_WORK.set(self)
        try:
            yield
        finally:
            _AT_WORK.reset(token)


ALONE = Team()
_AT_WORK = ContextVar("team", default=ALONE)


def _on_own_device(storage: Any, place: str) -> Any:
    return storage.cuda() if place.startswith("cuda") else storage


def at_work() -> Team:
    """The team whose joint job is running. Outside such a job, every process is alone."""
    return _AT_WORK.get()
