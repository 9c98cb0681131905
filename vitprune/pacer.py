"""The pacer, which is the one place where the clock steers a run.

It turns the time left into counts, and writes each into a ledger. A count that the ledger has already is
taken from there, so a resumed run makes the same choices, and a replayed one gives the same weights.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from vitprune.core.budget import Ledger
from vitprune.core.stopwatch import Stopwatch
from vitprune.pruning.trainer import ROUNDS, Pace, unpaced

# The most steps that the time left is divided among.
MAX_STEPS_AHEAD = 3
# A step's search and its measurement each take about `step_seconds`, and its finetuning should take more.
STEP_COST = 4


class Pacer:
    """Fits a run's finetuning into its time limit.

    Attributes:
        seconds: The time that the run has, from when the pacer was made, less what it keeps for its end.
        step_seconds: The time that a finetuned model takes to build, score and time.
        save: Stores the ledger, whenever that has changed.
    """

    def __init__(self, seconds: float = math.inf, ledger: Ledger | None = None) -> None:
        self.seconds, self.step_seconds = seconds, 0.0
        self.ledger = ledger or Ledger()
        self.save: Callable[[Ledger], None] = lambda _: None
        self.watch = Stopwatch()

    @property
    def seconds_left(self) -> float:
        return max(self.seconds - self.watch.seconds, 0.0)

    def timings(self, key: str, measure: Callable[[], Iterable[float]]) -> list[float]:
        """Returns the stored figures of a timing, or else measures and stores them."""
        if key not in self.ledger.timings:
            self.ledger.timings[key] = list(map(float, measure()))
            self.save(self.ledger)
        return self.ledger.timings[key]

    def steps_left(self, done: int) -> int:
        """Returns how many more steps are to share the time that is left after `done` of them."""
        affordable = math.sqrt(self.seconds_left / (STEP_COST * self.step_seconds + 1e-9))
        return self._count(f"steps after {done}", min(affordable, MAX_STEPS_AHEAD))

    def has_time(self, name: str, seconds: float, steps: int = 2) -> bool:
        """Tells whether work of so many seconds leaves the time to measure so many `steps`."""
        return bool(self._count(f"time for {name}", self.seconds_left > seconds + steps * self.step_seconds))

    @contextmanager
    def measuring_step(self) -> Iterator[None]:
        """A context in which a finetuned model is measured. Its length replaces the forecast."""
        watch = Stopwatch()
        yield
        self.step_seconds = watch.seconds

    def pace(self, name: str, share: float, image_seconds: float, is_step: bool = True) -> Pace:
        """Returns the pace at which a training takes this share of the time that is left.

        `image_seconds` is a forecast for the first round. Each later round follows the one before it, so the
        training ends on time even when the machine's speed changes. A step also leaves time to measure it.
        """
        if self.seconds == math.inf:
            return unpaced
        end = self.watch.seconds + share * self.seconds_left - is_step * self.step_seconds
        begun: list[tuple[int, int, float]] = []

        def images(number: int) -> int:
            now, each = self.watch.seconds, image_seconds
            if begun:
                earlier, count, then = begun[-1]
                each = (now - then) / max(count * (number - earlier), 1)
            count = self._count(f"{name}, round {number}", (end - now) / (ROUNDS - number) / each)
            begun.append((number, count, now))
            return count

        return images

    def _count(self, key: str, count: float) -> int:
        if key not in self.ledger.counts:
            self.ledger.counts[key] = max(int(count), 0)
            self.save(self.ledger)
        return self.ledger.counts[key]
