"""Reading images in batches, ahead of an accelerator and in bounded memory."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, default_collate, get_worker_info

from vitprune.core.progress import SILENT, Progress
from vitprune.pruning.micro_batches import MicroBatches

IMAGES_PER_BATCH, IMAGES_PER_READ = 16, 64
MAX_READERS = 8
# Fewer images are read sooner than the readers start.
MIN_IMAGES = 512
MAX_CACHED_BYTES = 2**29
# The greatest value that is cached in 16 bits.
MAX_HALVED = 1_000

Images = Dataset[tuple[Tensor, int]]
Key = TypeVar("Key")

_reader_count: ContextVar[int | None] = ContextVar("readers", default=None)


class Cached(Dataset[tuple[Tensor, int]]):
    """Images that are decoded only once, for as many as fit in `MAX_CACHED_BYTES`. Pixels keep 16 bits."""

    def __init__(self, images: Images) -> None:
        self._images = images
        self._kept: dict[int, tuple[Tensor, int]] = {}

    def __len__(self) -> int:
        return size(self._images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if index not in self._kept:
            values, label = self._images[index]
            # The columns of a table, and unnormalised pixels, can be too large for 16 bits.
            halved = values.half() if values.ndim == 3 and values.abs().max() < MAX_HALVED else values
            if len(self._kept) * halved.nbytes >= MAX_CACHED_BYTES or get_worker_info():
                return halved.float(), label
            self._kept[index] = halved, label
        values, label = self._kept[index]
        return values.float(), label


def first(images: Images, count: int) -> Images:
    return Subset(images, range(min(count, size(images))))


def size(images: Images) -> int:
    return len(images)  # type: ignore[arg-type]


def read_batch(images: Images, indices: Iterable[int]) -> tuple[Tensor, Tensor]:
    pixels, labels = default_collate([images[index] for index in indices])
    return pixels, labels


@torch.no_grad()
def run_over(
    function: Callable[[Tensor], Tensor],
    images: Images,
    device: torch.device | str,
    progress: Progress = SILENT,
    title: str = "",
    batch_size: int = IMAGES_PER_BATCH,
) -> tuple[Tensor, Tensor]:
    """The function's outputs for all the images, and their labels, both on the CPU."""

    def run(batch: Tensor) -> Tensor:
        # A copy, or a class token would keep all its batch's other tokens alive.
        return function(batch).to("cpu", torch.float32, copy=True)

    outputs: list[Tensor] = []
    labels, micro_batches, everything = [], MicroBatches(progress), range(size(images))
    # After preprocessing, torch's threads spin on, and would slow another runtime at every small batch.
    step = batch_size * (IMAGES_PER_READ // batch_size if batch_size < IMAGES_PER_BATCH else 1)
    keys = [everything[start : start + step] for start in everything[::step]]
    read = partial(read_batch, images)
    with progress.task(title, size(images)) as advance:
        for batch, batch_labels in feed(read, keys, torch.device(device), size(images)):
            outputs += [each for part in batch.split(batch_size) for each in micro_batches.apply(run, part)]
            labels.append(batch_labels)
            advance(len(batch))
    return torch.cat(outputs), torch.cat(labels)


def feed(
    read: Callable[[Key], tuple[Tensor, Tensor]], keys: Iterable[Key], device: torch.device, images: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """`read` of each key, with its first tensor on the device. `images` is about how many are read."""
    count = readers(device, images)
    loader = DataLoader(
        _Reading(read, as_arrays=bool(count)),
        batch_size=None,
        sampler=keys,
        num_workers=count,
        collate_fn=tuple,
        multiprocessing_context="fork" if count else None,
        generator=torch.Generator(),
    )
    for parts in loader:
        pixels, rest = map(torch.as_tensor, parts)
        is_cuda = device.type == "cuda"
        yield (pixels.pin_memory() if is_cuda else pixels).to(device, non_blocking=is_cuda), rest


@contextmanager
def reader_count(count: int | None, *devices: str) -> Iterator[None]:
    """A context in which so many processes read images. By default some do if any of the devices is a GPU.

    That holds for an engine's images too, which are read onto the CPU wherever it runs.
    """
    has_gpu = count is None and any(each != "cpu" for each in devices)
    token = _reader_count.set(_spare_cores() if has_gpu else count)
    try:
        yield
    finally:
        _reader_count.reset(token)


def readers(device: torch.device, images: int) -> int:
    """Returns the number of processes that read images, which is 0 for the CPU unless one was set.

    They are forked, since a Dataset may hold closures. Only Linux forks a process with threads safely.
    """
    if images < MIN_IMAGES or sys.platform != "linux":
        return 0
    if (count := _reader_count.get()) is not None or device.type == "cpu":
        return count or 0
    return _spare_cores()


def _spare_cores() -> int:
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(MAX_READERS, cores - 1))


class _Reading(Dataset[tuple[Any, ...]], Generic[Key]):
    """Workers send arrays through their pipes. Tensors need shared memory, of which Docker gives 64 MB."""

    def __init__(self, read: Callable[[Key], tuple[Tensor, Tensor]], as_arrays: bool) -> None:
        self._read, self._as_arrays = read, as_arrays

    def __getitem__(self, key: Key) -> tuple[Any, ...]:
        return tuple(each.detach().numpy() if self._as_arrays else each for each in self._read(key))
