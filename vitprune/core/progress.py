"""How library code tells its caller what is going on, and learns how much time it has."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """A receiver of a run's notes, curves and progress. It ignores them; override what you want to see."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def figures(self, text: str) -> None:
        """A table of figures that are final before the run is, in plain text."""

    def scalar(self, tag: str, value: float, step: int) -> None:
        """A point on a curve."""

    def task(self, title: str, total: int) -> AbstractContextManager[Callable[[int], object]]:
        """A job of `total` steps. The function that it gives is told of steps as they are done."""
        return nullcontext(lambda steps: None)

    def track(self, title: str, items: Sequence[T]) -> Iterator[T]:
        with self.task(title, len(items)) as advance:
            for item in items:
                yield item
                advance(1)


SILENT = Progress()


@dataclass(frozen=True, order=True)
class Deadline:
    """A moment on the monotonic clock. The default never comes."""

    at: float = math.inf

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    @property
    def seconds_left(self) -> float:
        return max(self.at - time.monotonic(), 0.0)

    @property
    def passed(self) -> bool:
        return self.seconds_left == 0

    def less(self, seconds: float) -> "Deadline":
        return Deadline(self.at - seconds)

    def share(self, fraction: float) -> "Deadline":
        """The deadline of a stage that may use this much of the time left."""
        return Deadline.after(fraction * self.seconds_left)


NO_DEADLINE = Deadline()
