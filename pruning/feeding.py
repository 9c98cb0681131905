"""Batches that are read ahead of an accelerator, in bounded memory."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

MOST_READERS = 8
# Fewer images are read sooner than the readers start.
LEAST_IMAGES = 512

Key = TypeVar("Key")


def feed(
    read: Callable[[Key], tuple[Tensor, Tensor]], keys: Iterable[Key], device: torch.device, images: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """`read` of each key, with its first tensor on the device. `images` is about how many are read."""
    count = readers(device, images)
    loader = DataLoader(
        _Reading(read),
        batch_size=None,
        sampler=keys,
        num_workers=count,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if count else None,
        generator=torch.Generator(),
    )
    for pixels, rest in loader:
        yield pixels.to(device, non_blocking=device.type == "cuda"), rest


def readers(device: torch.device, images: int) -> int:
    """On the CPU they would take the model's cores. They are forked, for a Dataset may hold closures."""
    if device.type == "cpu" or images < LEAST_IMAGES or "fork" not in multiprocessing.get_all_start_methods():
        return 0
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(MOST_READERS, cores - 1))


class _Reading(Dataset[tuple[Tensor, Tensor]], Generic[Key]):
    def __init__(self, read: Callable[[Key], tuple[Tensor, Tensor]]) -> None:
        self._read = read

    def __getitem__(self, key: Key) -> tuple[Tensor, Tensor]:
        return self._read(key)
