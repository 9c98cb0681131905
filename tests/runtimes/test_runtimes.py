import platform
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.helpers import ROOT, random_images, tiny_vit
from vitprune import InputError, Plan
from vitprune.core.profile import Deployment
from vitprune.pruning.cut import Surgeon
from vitprune.runtimes import onnx, timing
from vitprune.runtimes.runners import resolve_deployment


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224"])
@torch.no_grad()
def test_onnx_file_gives_the_models_logits_at_any_batch_size(tmp_path, name):
    surgeon = Surgeon(tiny_vit(name), drop_dead_tokens=True)
    model = surgeon.cut(Plan((0, 3), (1, 3)), surgeon.identity_stand_ins())
    onnx.export(model, (3, 16, 16), tmp_path / "model.onnx")
    session = onnx.open_session(tmp_path / "model.onnx", Deployment("cpu", "onnx", 1, 1))
    for images in (random_images(1), random_images(7)):
        torch.testing.assert_close(session(images), model(images), atol=1e-4, rtol=0)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


def test_timing_warms_up_interleaves_and_credits_each_runner(monkeypatch):
    calls = []

    def now():
        # A runner's first call is a hundred times slower than its others.
        return sum(cost * (100 if cost not in calls[:index] else 1) for index, cost in enumerate(calls))

    monkeypatch.setattr(timing.time, "perf_counter", now)
    runners = [lambda: calls.append(0.003), lambda: calls.append(0.001)]
    times_ms = timing.time_side_by_side(runners, timing.Repeats(seconds=0.082))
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
        resolve_deployment(device, "torch", 1, None)


@pytest.mark.parametrize(("noise", "rounds"), [(0.001, 20), (0.2, 80)])
def test_a_pair_is_timed_for_longer_only_while_its_interval_is_wide(monkeypatch, noise, rounds):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(timing, "_seconds", lambda call: call() * rng.lognormal(0, noise))
    times_ms = timing.time_pair(lambda: 3.0, lambda: 2.0, timing.Repeats(0, min_rounds=20), spells=4)
    assert len(times_ms) == rounds
    assert np.median(times_ms, axis=0) == pytest.approx([3000, 2000], rel=0.1)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The thresholds are glibc's.")
def test_timed_calls_meet_no_page_faults_in_a_fresh_process():
    script = """
import resource
import numpy as np
from vitprune.runtimes.timing import Repeats, time_side_by_side

def faults():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    [np.ones(2**18) for _ in range(12)]
    counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)

counts = []
time_side_by_side([faults], Repeats(0))
print(counts[-1])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert int(done.stdout) < 100
