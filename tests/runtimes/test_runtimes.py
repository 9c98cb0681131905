import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from vitprune import InputError
from vitprune.core.config import Config
from vitprune.runtimes import timing
from vitprune.runtimes.base import open_runtime


@pytest.fixture
def blocks(monkeypatch):
    monkeypatch.setattr(timing, "BLOCK_SECONDS", 0.06)


def test_models_that_evict_each_others_weights_are_timed_as_each_runs_alone(blocks):
    calls = []

    def model(seconds):
        def timer():
            # Its first five calls after another model's each take 4 ms longer.
            is_cold = calls[-5:] != [seconds] * 5
            calls.append(seconds)
            return seconds + 0.004 * is_cold

        return timer

    timed = timing.time_side_by_side([model(0.003), model(0.001)], timing.Repeats(0, min_rounds=20))
    np.testing.assert_allclose(timed.blocks_ms, [[3, 1]] * 20)
    assert timed.speedup().measured == pytest.approx(3)
    assert timed.percentile_ms(0, 100) == pytest.approx(3)
    assert 20 <= np.count_nonzero(np.diff(calls)) <= 2 * 20 + 4


@pytest.mark.parametrize(("rounds", "expected"), [(199, None), (200, 100)])
def test_a_percentile_needs_200_calls(rounds, expected, blocks):
    timed = timing.time_side_by_side([lambda: 0.1], timing.Repeats(0, min_rounds=rounds))
    assert timed.percentile_ms(0, 95) == expected


def test_latencies_side_by_side_agree_with_their_speedups_on_a_machine_that_drifts(blocks):
    rng, slowdown = np.random.default_rng(0), iter(np.linspace(1, 3, 1000))
    timers = [lambda each=each: each * next(slowdown) * rng.lognormal(0, 0.05) for each in (3, 1, 1.2)]
    timed = timing.time_side_by_side(timers, timing.Repeats(320), windows=5)
    # The third model ran in the first window alone, while the machine was still fast.
    assert timed.latency_ms(2) < timed.latency_ms(1)
    assert timed.latency_ms(2, beside=1) / timed.latency_ms(1) == pytest.approx(1.2, rel=0.05)


def test_steady_times_keep_their_ratios_on_a_machine_that_drifts():
    rng = np.random.default_rng(0)
    times_ms = rng.uniform(1, 3, (15, 1)) * [30, 20, 10]
    times_ms[rng.permutation(15)[:6], [0, 0, 1, 1, 2, 2]] *= 5
    steady_ms = timing.Timing(times_ms, ()).steady_ms()
    assert steady_ms / steady_ms[2] == pytest.approx([3, 2, 1])


def test_under_torchrun_a_deployment_still_has_every_core(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda only_physical_cores: 6)
    assert open_runtime(Config()).deployment.threads == torch.get_num_threads()
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "any")
    assert open_runtime(Config()).deployment.threads == 6
    assert open_runtime(Config(num_threads=2)).deployment.threads == 2


@pytest.mark.slow
@torch.no_grad()
def test_the_compiled_runtime_freezes_the_weights():
    model, inputs = (
        torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)).eval(),
        torch.ones(8, 3, 2, 2),
    )
    engine, expected = open_runtime(Config(runtime="compile")).build(model, (3, 2, 2)), model(inputs)
    torch.testing.assert_close(engine(inputs), expected)
    # Frozen, the BatchNorm has been folded into a constant, which no longer follows its parameter.
    model[1].weight.data.mul_(2)
    torch.testing.assert_close(engine(inputs), expected)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "cuda:x"])
def test_unknown_or_absent_device_is_refused(device):
    with pytest.raises(InputError, match="--device"):
        open_runtime(Config(device=device))


@pytest.mark.parametrize(("noise", "rounds"), [(0.001, 20), (0.2, 80)])
def test_a_pair_is_timed_for_longer_only_while_its_interval_is_wide(noise, rounds):
    rng = np.random.default_rng(0)
    dense, other = lambda: 3 * rng.lognormal(0, noise), lambda: 2 * rng.lognormal(0, noise)
    timed = timing.time_side_by_side([dense, other], timing.Repeats(1e6, max_rounds=20), windows=4)
    assert len(timed.blocks_ms) == rounds
    assert [timed.latency_ms(0), timed.latency_ms(1)] == pytest.approx([3000, 2000], rel=0.1)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The thresholds are glibc's.")
@pytest.mark.slow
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

from vitprune.core.deployment import Deployment
from vitprune.runtimes.openvino import OpenVinoRuntime

first, second = (OpenVinoRuntime(Deployment("cpu", "openvino", 1, 1)) for _ in range(2))
del first, second
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.slow
def test_ctrl_c_is_handled_after_two_openvino_runtimes_are_freed():
    assert subprocess.check_output([sys.executable, "-c", SIGNAL_AFTER_OPENVINO]).strip() == b"interrupted"
