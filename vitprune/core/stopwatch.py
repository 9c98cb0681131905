"""The stopwatch, through which runs, reports and progress bars read the clock."""

import time


class Stopwatch:
    """Measures the time since it was made."""

    def __init__(self) -> None:
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started
