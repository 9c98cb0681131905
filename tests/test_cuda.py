"""The CUDA path, against the CPU's."""

import json
from dataclasses import replace

import pytest
import torch

import vitprune
from tests.helpers import random_images, tiny_vit
from tests.models.trained import open_evaluator
from tests.test_run import BRIEF, rescored, stored
from vitprune import Plan
from vitprune.budget import choose_budget
from vitprune.cli import main
from vitprune.core.config import Config
from vitprune.runtimes.base import open_runtime
from vitprune.runtimes.eager import TorchEngine
from vitprune.runtimes.timing import Repeats, time_side_by_side, wall_clock

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MERGING = [Plan((0,), (2,), 12, (0, 2), kind) for kind in ("tome", "gtp", "ward")]


@torch.no_grad()
@pytest.mark.parametrize("plan", [Plan((1, 3), (0, 2)), *MERGING], ids=str)
def test_repair_gives_the_model_that_it_gives_on_the_cpu(plan):
    calibration, unseen = random_images(200), random_images(21, plan.image_size or 16, seed=1)
    expected = vitprune.apply(tiny_vit(), plan, calibration)(unseen)
    logits = vitprune.apply(tiny_vit().cuda(), plan, calibration)(unseen.cuda()).cpu()
    assert (logits - expected).abs().amax(dim=1).median() < 0.02 * expected.std()


def test_cuda_events_time_what_the_clock_does():
    timer = TorchEngine(tiny_vit().cuda()).timer(random_images(64))
    by_events, by_clock = time_side_by_side([timer, wall_clock(timer)], Repeats(1)).steady_ms()
    assert 0.5 * by_clock < by_events < 1.1 * by_clock


@pytest.mark.parametrize("plan", [Plan(), *MERGING], ids=str)
def test_a_cuda_graph_replays_a_small_model_faster_than_its_launches(plan):
    model, images = vitprune.apply(tiny_vit(), plan).cuda(), random_images(1, plan.image_size or 16)
    timers = [TorchEngine(model, as_graph=each).timer(images) for each in (False, True)]
    assert time_side_by_side(timers, Repeats(0.1)).speedup().measured > 1


@pytest.mark.parametrize(
    "target", [["--budget", "3"], ["--speedup", "1", "--levers", "depth,tokens,resolution"]], ids=str
)
def test_a_run_on_the_gpu_scores_the_same_on_the_cpu(model_flags, images, tmp_path, capsys, target):
    flags = [*model_flags, "--data", str(images), *BRIEF, "--device", "cuda", "--out", str(tmp_path)]
    assert main(["run", *flags, *target]) in (0, 3)
    accuracy = stored(tmp_path)["pruned"]["accuracy"]
    assert rescored(tmp_path, images) == pytest.approx([accuracy] * 4)

    capsys.readouterr()
    assert main(["eval", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(accuracy)


def test_the_verdict_is_forecast_from_a_whole_batch(images):
    """A GPU takes far less than 64 times as long for 64 times the images."""
    workload = open_evaluator(images).workload
    runtimes = (open_runtime(Config(device="cuda", batch_size=size)) for size in (8, 512))
    small, large = (
        choose_budget(replace(workload, runtime=each), Config(), ["depth"], 1).verify_seconds
        for each in runtimes
    )
    assert large < 4 * small
