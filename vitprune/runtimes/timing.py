"""The one way in which models are timed: as a server calls them, and side by side.

A *block* is a run of consecutive calls of one model, after a warm-up. A *round* has one block of each model.
Models that took turns call by call would evict each other's weights from the cache, which no server sees.
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import stats

from vitprune.core.errors import InputError, first_line
from vitprune.core.intervals import speedup_interval
from vitprune.core.plan import Floats
from vitprune.core.progress import SILENT, Progress
from vitprune.core.result import Estimate
from vitprune.runtimes.devices import synchronize

# The length of a block, and of the warm-up before it. The cache takes about this long to fill, and the idle
# threads of an onnxruntime session spin for nearly as long after its last call.
BLOCK_SECONDS = 0.06
# The median of fewer than 6 values has no 95% interval.
MIN_ROUNDS = 7
# The fewest calls that a percentile is taken from.
MIN_PERCENTILE_CALLS = 200
# A speed-up's interval, as a share of it, that is narrow enough to decide on.
WANTED_WIDTH = 0.015
# Dropped at either end. A mean of the rest is as steady as a median of a third more rounds.
TRIMMED_SHARE = 0.15
# Just under the greatest block by which glibc sets its thresholds.
SETTLING_BYTES = 31 * 2**20
CAPTURE_WARM_UPS = 3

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


def graph_timer(launch: Callable[[], object], device: torch.device) -> Timer:
    """A timer of the work as a replayed CUDA graph, which leaves out the launch of each kernel."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    # The libraries choose kernels and take workspaces in their first calls, which a graph cannot hold.
    with torch.cuda.stream(stream):
        for _ in range(CAPTURE_WARM_UPS):
            launch()
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.graph(graph, stream=stream):
            outputs = launch()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"The model cannot run as a CUDA graph: {first_line(error)}. Give --runtime torch."
        ) from error

    def replay(_tensors_in_use: object = (launch, outputs)) -> None:
        graph.replay()

    return device_timer(replay, device)


@dataclass(frozen=True)
class Repeats:
    """The length of a timing window: `seconds`, but at most `max_rounds`, and `min_rounds` in the first."""

    seconds: float
    min_rounds: int = MIN_ROUNDS
    max_rounds: int = 200


@dataclass(frozen=True)
class Timing:
    """The times of models that were timed together. A model goes by its place among the timers.

    Attributes:
        blocks_ms: The median call of each block, with a row for each round and a column for each model.
            It is NaN where a model sat a round out.
        calls_ms: Every timed call of each model.
    """

    blocks_ms: Floats
    calls_ms: tuple[Floats, ...]

    def speedup(self, model: int = 1, over: int = 0) -> Estimate:
        """Returns how many times as fast one model is as another, from the rounds that both ran in."""
        pairs = self.blocks_ms[:, [over, model]]
        return speedup_interval(*pairs[~np.isnan(pairs).any(axis=1)].T)

    def latency_ms(self, model: int = 0, beside: int | None = None) -> float:
        """Returns a model's median latency.

        The machine's speed drifts, so two plain medians can contradict the speed-up between them. The
        latency `beside` another model is that model's times the speed-up, and always agrees with it.
        """
        if beside is None:
            return float(np.nanmedian(self.blocks_ms[:, model]))
        return self.latency_ms(beside) * self.speedup(beside, over=model).measured

    def percentile_ms(self, model: int, percent: float) -> float | None:
        """Returns a percentile of a model's calls, or None if there were too few to tell."""
        calls = self.calls_ms[model]
        return float(np.percentile(calls, percent)) if len(calls) >= MIN_PERCENTILE_CALLS else None

    def steady_ms(self) -> Floats:
        """Returns each model's trimmed mean, once the speed of the machine in each round is divided out."""
        slowdown = np.median(self.blocks_ms / np.median(self.blocks_ms, axis=0), axis=1, keepdims=True)
        return stats.trim_mean(self.blocks_ms / slowdown, TRIMMED_SHARE)


class InOrder:
    """The timer of a model whose time depends on its image. One call is a pass over several images.

    Attributes:
        weights: The share of all images that each timed one stands for. By default the shares are equal.
        passes_ms: The milliseconds of each image, in each pass so far.
    """

    def __init__(self, timers: Sequence[Timer], weights: Floats | None = None) -> None:
        self._timers, self.passes_ms = timers, list[list[float]]()
        self.weights = np.full(len(timers), 1 / len(timers)) if weights is None else weights

    def __call__(self) -> float:
        self.passes_ms.append([1000 * timer() for timer in self._timers])
        return len(self._timers) * float(self.weights @ self.passes_ms[-1]) / 1000

    @property
    def calls_ms(self) -> Floats:
        """The calls' times, drawn again so that each image appears as often as its weight says."""
        calls = np.array(self.passes_ms)
        levels = (np.arange(calls.size) + 0.5) / calls.size
        weights = np.broadcast_to(self.weights, calls.shape)
        return np.quantile(calls, levels, weights=weights, method="inverted_cdf")

    def per_image(self, timing: Timing, model: int) -> Timing:
        """Returns the timing with the mean of one image in each block of `model`, which this has timed."""
        blocks_ms, calls_ms = timing.blocks_ms.copy(), list(timing.calls_ms)
        blocks_ms[:, model] /= len(self._timers)
        calls_ms[model] = self.calls_ms
        return Timing(blocks_ms, tuple(calls_ms))


def time_side_by_side(
    timers: Sequence[Timer],
    repeats: Repeats,
    progress: Progress = SILENT,
    title: str = "Timing",
    *,
    windows: int = 1,
    focus: Collection[int] = (0, 1),
) -> Timing:
    """Times models in rounds, each in a fresh order, so that a slowdown of the machine cancels in the ratios.

    Args:
        windows: The most windows to take. No more follow once the second model's speed-up over the first
            has a narrow interval.
        focus: The models that run in every round. With several windows, the others run in the first alone.
    """
    settle_allocator()
    rng, blocks_ms, calls_ms = np.random.default_rng(0), list[Floats](), [list[float]() for _ in timers]
    # A first call may compile the model, and so says nothing of the length of a round.
    for timer in timers:
        timer()
    call_seconds = [timer() for timer in timers]
    for window in range(windows):
        models = sorted(focus) if window else range(len(timers))
        round_seconds = sum(2 * max(BLOCK_SECONDS, call_seconds[each]) for each in models)
        least = 1 if window else repeats.min_rounds
        rounds = int(np.clip(repeats.seconds / round_seconds, least, repeats.max_rounds))
        for _ in progress.track(title, range(rounds)):
            blocks_ms.append(np.full(len(timers), np.nan))
            for model in rng.permutation(models):
                _warm_up, block_ms = _block(timers[model]), _block(timers[model])
                blocks_ms[-1][model] = np.median(block_ms)
                calls_ms[model] += block_ms
        timing = Timing(np.array(blocks_ms), tuple(map(np.array, calls_ms)))
        if windows == 1 or _is_narrow(timing.speedup()):
            break
    return timing


def _block(timer: Timer) -> list[float]:
    """Calls a model for the length of a block, and returns the milliseconds of each call."""
    calls_ms, seconds = list[float](), 0.0
    while not calls_ms or seconds < BLOCK_SECONDS:
        calls_ms.append(1000 * timer())
        seconds += calls_ms[-1] / 1000
    return calls_ms


def _is_narrow(speedup: Estimate) -> bool:
    return speedup.high - speedup.low <= WANTED_WIDTH * speedup.measured


def settle_allocator() -> None:
    """Until it has freed one large block, glibc hands activations back to the system after every layer.

    The page faults that follow slow large models most, so speed-ups would depend on what ran before.
    """
    np.empty(SETTLING_BYTES, np.uint8)
