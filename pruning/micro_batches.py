"""Micro-batches, which shrink after an out-of-memory error."""

import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from vitprune.core.progress import SILENT, Progress

T = TypeVar("T")


class MicroBatches:
    """A splitter that halves a batch that does not fit, and keeps to that size from then on."""

    def __init__(self, progress: Progress = SILENT) -> None:
        self._most, self._progress = sys.maxsize, progress

    def map(self, function: Callable[[slice], T], count: int) -> Iterator[T]:
        """`function` of slices that cover `count` images. A call that fails must change nothing."""
        start = 0
        while start < count:
            size = min(self._most, count - start)
            try:
                result = function(slice(start, start + size))
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                self._most = size // 2
                self._progress.note(
                    f"{size} images at once did not fit in memory, so {self._most} are taken."
                )
                continue
            start += size
            yield result

    def apply(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Iterator[Tensor]:
        return self.map(lambda part: function(batch[part]), len(batch))


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only CUDA has a class of its own for it."""
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )
