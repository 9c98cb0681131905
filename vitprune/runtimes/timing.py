"""Timing models side by side."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from vitprune.core.intervals import speedup_interval
from vitprune.core.plan import Floats
from vitprune.core.progress import SILENT, Progress
from vitprune.runtimes.devices import synchronize

WARM_UP_CALLS = 2
# The median of fewer than 6 values has no 95% interval.
MIN_ROUNDS = 7
# A speed-up's interval, as a share of it, that is narrow enough to decide on.
WANTED_WIDTH = 0.015
# Dropped at either end. A mean of the rest is as steady as a median of a third more rounds.
TRIMMED_SHARE = 0.15
# Just under the greatest block by which glibc sets its thresholds.
SETTLING_BYTES = 31 * 2**20

# Runs a model on its batch of images once, and returns the seconds that it took.
Timer = Callable[[], float]


def wall_clock(call: Callable[[], object]) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return timer


def device_timer(launch: Callable[[], object], device: torch.device) -> Timer:
    """A timer of asynchronous work. CUDA's own events leave out the host's wait for the result."""

    def by_events() -> float:
        stream = torch.cuda.current_stream(device)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream.synchronize()
        start.record(stream)
        launch()
        end.record(stream)
        end.synchronize()
        return start.elapsed_time(end) / 1000

    def until_done() -> None:
        launch()
        synchronize(device)

    return by_events if device.type == "cuda" else wall_clock(until_done)


@dataclass(frozen=True)
class Repeats:
    """The length of a timing window: `seconds`, but at least `min_rounds` and at most `max_rounds`."""

    seconds: float
    min_rounds: int = MIN_ROUNDS
    max_rounds: int = 200


def time_side_by_side(
    timers: Sequence[Timer],
    repeats: Repeats,
    progress: Progress = SILENT,
    title: str = "Timing",
) -> Floats:
    """Milliseconds, with a row for each round and a column for each timer.

    Every round calls each once, in a fresh order, so that a slowdown of the machine cancels in the ratios.
    """
    settle_allocator()
    for _ in range(WARM_UP_CALLS):
        round_seconds = sum(timer() for timer in timers)
    rounds = int(np.clip(repeats.seconds / round_seconds, repeats.min_rounds, repeats.max_rounds))
    rng = np.random.default_rng(0)
    seconds = np.empty((rounds, len(timers)))
    for row in progress.track(title, range(rounds)):
        for column in rng.permutation(len(timers)):
            seconds[row, column] = timers[column]()
    return 1000 * seconds


def time_pair(
    dense: Timer, other: Timer, repeats: Repeats, windows: int, progress: Progress = SILENT
) -> Floats:
    return time_until_steady([dense, other], repeats, windows, progress)


def time_until_steady(
    timers: Sequence[Timer], repeats: Repeats, windows: int, progress: Progress = SILENT
) -> Floats:
    """Up to so many timing windows, pooled until the second timer's speed-up over the first is narrow."""
    times_ms = np.empty((0, len(timers)))
    for _ in range(windows):
        times_ms = np.vstack([times_ms, time_side_by_side(timers, repeats, progress, "Timing side by side")])
        speedup = speedup_interval(times_ms[:, 0], times_ms[:, 1])
        if speedup.high - speedup.low <= WANTED_WIDTH * speedup.measured:
            break
    return times_ms


def warmed(timer: Timer) -> Timer:
    """A timer of the second of two calls. The first meets another runtime's threads, which still spin."""

    def second() -> float:
        timer()
        return timer()

    return second


def steady_times(times_ms: Floats) -> Floats:
    """Each timer's trimmed mean, once the speed of the machine in each round is divided out."""
    slowdown = np.median(times_ms / np.median(times_ms, axis=0), axis=1, keepdims=True)
    return stats.trim_mean(times_ms / slowdown, TRIMMED_SHARE)


def settle_allocator() -> None:
    """Until it has freed one large block, glibc hands activations back to the system after every layer.

    The page faults that follow slow large models most, so speed-ups would depend on what ran before.
    """
    np.empty(SETTLING_BYTES, np.uint8)
