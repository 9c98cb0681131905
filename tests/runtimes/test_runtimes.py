import platform
import subprocess
import sys

import numpy as np
import pytest

from vitprune import InputError
from vitprune.core.config import Config
from vitprune.runtimes import timing
from vitprune.runtimes.base import open_runtime


def test_timing_warms_up_interleaves_and_credits_each_timer(monkeypatch):
    calls = []

    def now():
        # A timer's first call is a hundred times slower than its others.
        return sum(cost * (100 if cost not in calls[:index] else 1) for index, cost in enumerate(calls))

    monkeypatch.setattr(timing.time, "perf_counter", now)
    timers = [timing.wall_clock(lambda: calls.append(0.003)), timing.wall_clock(lambda: calls.append(0.001))]
    times_ms = timing.time_side_by_side(timers, timing.Repeats(seconds=0.082))
    np.testing.assert_allclose(times_ms, [[3, 1]] * 20)
    assert set(zip(calls[0::2], calls[1::2], strict=True)) == {(0.003, 0.001), (0.001, 0.003)}


def test_steady_times_keep_their_ratios_on_a_machine_that_drifts():
    rng = np.random.default_rng(0)
    times_ms = rng.uniform(1, 3, (15, 1)) * [30, 20, 10]
    times_ms[rng.permutation(15)[:6], [0, 0, 1, 1, 2, 2]] *= 5
    steady_ms = timing.steady_times(times_ms)
    assert steady_ms / steady_ms[2] == pytest.approx([3, 2, 1])


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:x"])
def test_unknown_or_absent_device_is_refused(device):
    with pytest.raises(InputError, match="--device"):
        open_runtime(Config(device=device))


@pytest.mark.parametrize(("noise", "rounds"), [(0.001, 20), (0.2, 80)])
def test_a_pair_is_timed_for_longer_only_while_its_interval_is_wide(noise, rounds):
    rng = np.random.default_rng(0)
    dense, other = lambda: 3 * rng.lognormal(0, noise), lambda: 2 * rng.lognormal(0, noise)
    times_ms = timing.time_pair(dense, other, timing.Repeats(0, min_rounds=20), windows=4)
    assert len(times_ms) == rounds
    assert np.median(times_ms, axis=0) == pytest.approx([3000, 2000], rel=0.1)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The thresholds are glibc's.")
def test_timed_calls_meet_no_page_faults_in_a_fresh_process():
    script = """
import resource
import numpy as np
from vitprune.runtimes.timing import Repeats, time_side_by_side, wall_clock

def faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    [np.ones(2**18) for _ in range(12)]
    counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

counts = []
time_side_by_side([wall_clock(faults)], Repeats(0))
print(counts[-1])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert int(done.stdout) < 100


SIGNAL_AFTER_OPENVINO = """
import signal

# A shell's background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)

from vitprune.core.profile import Deployment
from vitprune.runtimes.openvino import OpenVinoRuntime

first, second = (OpenVinoRuntime(Deployment("cpu", "openvino", 1, 1)) for _ in range(2))
del first, second
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_is_handled_after_two_openvino_runtimes_are_freed():
    assert subprocess.check_output([sys.executable, "-c", SIGNAL_AFTER_OPENVINO]).strip() == b"interrupted"
