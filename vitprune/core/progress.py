"""How library code tells its caller what is going on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """A receiver of a run's notes, curves and progress. It ignores them; override what you want to see."""

    def note(self, text: str) -> None:
        """Something that the user should know."""

    def figures(self, text: str) -> None:
        """A table of figures that are final before the run is, in plain text."""

    def time_left(self, seconds: float) -> None:
        """The time that the whole run has left. A run with a time limit tells it, and 0 at its end."""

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
