"""A run's time: what each stage took, and what is left."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from vitprune.core.progress import Deadline
from vitprune.core.result import Seconds


class Clock:
    def __init__(self, limit_minutes: float) -> None:
        self._started = time.monotonic()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self.deadline = Deadline.after(60 * limit_minutes)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._seconds[name] += time.monotonic() - started

    def seconds(self) -> Seconds:
        return Seconds(**self._seconds, total=time.monotonic() - self._started)
