"""`--fallback`: the threshold's bound, the joined files, and a whole run."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import random_images, slow, tiny_vit
from vitprune import InputError, Plan
from vitprune.cli import main
from vitprune.compression.space import SearchSpace
from vitprune.core import fallback
from vitprune.core.deployment import Deployment
from vitprune.core.result import Step
from vitprune.core.sequence import RISK
from vitprune.evaluator.baselines import Baselines
from vitprune.evaluator.fallback import PairTimer
from vitprune.pruning.fallback import WithFallback, margins
from vitprune.runtimes.base import runtime_for
from vitprune.runtimes.timing import Repeats, time_side_by_side


def test_the_threshold_breaks_the_limit_no_more_often_than_its_risk(monkeypatch):
    """At the margin m an image is lost with a chance of 0.3 (1 - m)^2. So t loses 10 (1 - t)^3 points."""
    monkeypatch.setattr(fallback, "THRESHOLDS", fallback.THRESHOLDS[::4])
    rng, right, drops = np.random.default_rng(0), np.ones(1_000, dtype=bool), []
    for _ in range(200):
        gaps = rng.random(len(right))
        small = rng.random(len(right)) > 0.3 * (1 - gaps) ** 2
        drops.append(10 * max(1 - fallback.loosest_threshold(gaps, small, right, right, 1.0), 0) ** 3)
    assert np.mean(np.array(drops) > 1) <= RISK
    assert np.median(drops) > 0.4


def test_no_threshold_saves_a_large_model_that_fails_and_none_is_needed_for_a_good_small_one():
    gaps, right = np.linspace(0, 1, 1_000), np.ones(1_000, dtype=bool)
    assert fallback.loosest_threshold(gaps, right, gaps > 0.1, right, 1.0) is None
    assert fallback.loosest_threshold(gaps, right, right, right, 1.0) == 0


@pytest.mark.parametrize("start", [4.5, 9])
def test_the_next_cut_aims_at_the_fastest_pair(start):
    speedups = np.linspace(2, 10, 801)
    best = speedups[np.argmin(1 / speedups + 3e-4 * speedups**3 / 1.5)]
    step = Step(1, Plan(), start, 0, 0, True, 100, passed_share=3e-4 * start**3, pair_speedup=3)
    assert fallback.next_pair_speedup([step], free=1.5) == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize(
    ("name", "classes"), [("onnx", 5), ("onnx", 1), slow("openvino", 5), slow("openvino", 1)]
)
@torch.no_grad()
def test_the_joined_file_and_the_module_give_each_image_the_right_models_logits(name, classes, tmp_path):
    small, large = (tiny_vit(depth=1, seed=seed, num_classes=classes) for seed in (0, 1))
    images, runtime = random_images(20), runtime_for(Deployment("cpu", name, 1, 1)).tuned()
    logits = small(images) if classes > 1 else torch.hstack([torch.zeros(20, 1), small(images)])
    gaps = logits.softmax(dim=1).sort().values.diff()[:, -1]
    threshold = float(gaps.sort().values[9:11].mean())
    expected = torch.where(gaps[:, None] < threshold, large(images), small(images))
    own, other = (runtime.build(each, (3, 16, 16), traceable=True) for each in (small, large))
    own.with_fallback(other, threshold, classes).save(tmp_path / runtime.file, {})
    for pair in (runtime.open(tmp_path, None), WithFallback(small, large, threshold)):
        torch.testing.assert_close(pair(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("count", [0, 11, 128])
def test_a_pair_is_timed_by_the_mean_of_all_images_however_few_are_timed(count):
    class Pair:
        def timer(self, image):
            return lambda: 0.011 if margins(image) < 0.5 else 0.001

    logits = torch.tensor([[0.0, 0.0]] + 4 * [[0.0, 9.0]]).repeat(200, 1)
    timer = PairTimer(Pair(), lambda batch: batch, TensorDataset(logits, torch.zeros(1_000)), 0.5, count)
    timing = timer.per_image(time_side_by_side([lambda: 0.006, timer], Repeats(0)), 1)
    figures = timer.figures(timing.latency_ms(1), 10)
    assert timing.speedup().measured == pytest.approx(2)
    assert (figures.share, figures.p50_ms, figures.p90_ms, figures.slow_ms) == pytest.approx((0.2, 1, 11, 11))
    assert np.mean(timing.calls_ms[1] > 5) == pytest.approx(0.2, abs=0.01)


@pytest.fixture(scope="module", params=[slow("onnx"), slow("openvino")])
def run(request, tmp_path_factory):
    """The images have no labels, and the model goes by their colour, which a smaller image shows too."""
    root, dense = tmp_path_factory.mktemp("pair"), tiny_vit(depth=1, num_classes=2)
    rng = np.random.default_rng(0)
    for split, count in (("train", 100), ("val", 200), ("test", 60)):
        (root / split).mkdir()
        for index in range(count):
            pixels = np.clip(rng.normal(rng.uniform(60, 200, 3), 20, (16, 16, 3)), 0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / split / f"{index}.png")
    with pytest.MonkeyPatch.context() as patch:
        # So tiny a model gains no real speed.
        patch.setattr(SearchSpace, "deployed_speedup", lambda *_: 100.0)
        patch.setattr("vitprune.compression.loop.MAX_STEPS", 1)
        patch.setattr("vitprune.compression.loop.affordable_points", lambda *_: 100)
        flags = {"levers": "resolution,bits", "runtime": request.param, "epochs": 0, "max_drop": 4}
        flags |= {"fallback": True, "num_threads": 1, "skip_accuracy_check": True, "crop_pct": 1}
        with torch.no_grad():
            dense.head.bias -= dense(0.5 * random_images(100, 1).expand(-1, -1, 16, 16)).mean(dim=0)
        return root, vitprune.optimize(dense, root, out=root.with_name(f"{root.name}-run"), **flags)


def test_a_run_delivers_one_file_that_passes_some_images_on(run):
    _, result = run
    pair = result.fallback
    assert 0 < pair.share < 1 and pair.mean_ms == pytest.approx(result.pruned.latency_ms)
    assert result.steps[0].bound_points <= 4 and 0 < result.steps[0].passed_share < 1
    assert f"{pair.share:.1%} of the test images" in (Path(result.folder) / "README.md").read_text()
    assert "Steps: speed predicted" in (Path(result.folder) / "report.html").read_text()


@pytest.mark.filterwarnings("ignore:.*missed its target")
def test_the_module_the_script_and_the_exports_serve_the_pair(run, tmp_path, capsys):
    data, result = run
    model, folder = vitprune.load(result.folder), result.folder
    assert isinstance(model, WithFallback) and model.threshold == result.fallback.threshold
    files = [str(data / "test" / f"{index}.png") for index in range(20)]
    assert main(["predict", folder, *files]) == 0
    served = subprocess.check_output([sys.executable, f"{folder}/predict.py", *files], text=True)
    assert served == capsys.readouterr().out
    assert main(["eval", folder, "--data", str(data), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["latency_ms"] > 0
    export = ["export", folder, "--force", "--data", str(data)]
    assert main([*export, "--with-preprocessing", "--out", str(tmp_path / "pixels")]) in (0, 3)
    assert main([*export, "--float", "--out", str(tmp_path / "float")]) == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"batch_size": 8}, "cannot regroup a batch"),
        ({"runtime": "torch"}, "one file"),
        ({"task": "regression"}, "how sure a classifier"),
        ({"fewer_params": 50}, "cannot be used with --fewer-params"),
    ],
)
def test_a_fallback_that_cannot_work_is_refused(tmp_path, flags, cause):
    with pytest.raises(InputError, match=cause):
        vitprune.optimize(tiny_vit(), TensorDataset(random_images(50)), fallback=True, out=tmp_path, **flags)


def test_a_latency_that_the_slow_path_cannot_meet_is_refused_before_the_search(images, tmp_path):
    flags = {"latency_ms": 1e-3, "max_drop": 50, "runtime": "onnx", "skip_accuracy_check": True}
    with pytest.raises(InputError, match="Raise --latency-ms, or leave out --fallback"):
        vitprune.optimize(tiny_vit(depth=1, num_classes=0), images, fallback=True, out=tmp_path, **flags)
    assert not (tmp_path / "steps").exists()


@pytest.mark.slow
def test_too_few_images_for_a_threshold_leave_the_fastest_baseline(images, tmp_path, monkeypatch):
    monkeypatch.setattr(Baselines, "_contenders", lambda self: self._deliverable[::-1])
    flags = {"max_drop": 5, "runtime": "onnx", "skip_accuracy_check": True, "num_threads": 1}
    result = vitprune.optimize(tiny_vit(depth=1, num_classes=0), images, fallback=True, out=tmp_path, **flags)
    assert result.found_by == "onnx-int8-tuned" and any("too few to confirm" in each for each in result.notes)
