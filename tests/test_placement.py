"""Every stage's device placement, on the `meta` device in place of a GPU."""

import pytest
import torch

import vitprune
from tests.helpers import random_images, slow, tiny_vit
from tests.joint_models import tiny_resnet
from tests.meta_device import meta_device
from vitprune import Plan
from vitprune.core.config import JOINT_ENV
from vitprune.pruning.trainer import Trainer
from vitprune.runtimes.eager import TorchEngine

BRIEF = {
    "algo": "greedy",
    "compare": "none",
    "evaluations": 1,
    "epochs": 0.3,
    "num_threads": 1,
    "batch_size": 1,
}
BRIEF |= {"runtime": "fake", "speedup": 2.5, "levers": "all", "skip_accuracy_check": True}

pytestmark = pytest.mark.filterwarnings("ignore:.*to a meta parameter")


def test_the_device_keeps_values_and_refuses_what_cuda_would():
    with meta_device():
        placed = torch.arange(3.0).to("meta")
        assert (placed * torch.ones(3, device="meta")).sum().item() == 3
        for fault in (lambda: placed + torch.ones(3), placed.numpy, lambda: torch.ones(3)[placed.long()]):
            with pytest.raises((RuntimeError, TypeError)):
                fault()


@pytest.mark.parametrize("kind", [slow("tome"), slow("gtp"), "ward"])
def test_repair_gives_the_model_that_it_gives_on_the_cpu(kind):
    plan, images = Plan((0,), (1,), 12, (0, 2), kind, {"blocks.2.mlp.fc1": 48}), random_images(30)
    expected = vitprune.apply(tiny_vit(), plan, images)(images)
    with meta_device():
        outputs = vitprune.apply(tiny_vit().to("meta"), plan, images)(images.to("meta")).cpu()
    assert (outputs - expected).abs().amax(dim=1).median() < 0.02 * expected.std()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        slow(lambda: tiny_vit(depth=2), {"compare": "map"}),
        slow(lambda: tiny_vit(depth=2), {"env": JOINT_ENV}),
        slow(lambda: tiny_vit(depth=2, num_classes=3), {"recipe": "paper", "epochs": 1, "levers": "depth"}),
    ],
    ids=["sites", "layers", "paper"],
)
def test_a_whole_run_keeps_its_tensors_on_the_device(make, options, images, tmp_path):
    with meta_device():
        result = vitprune.compress(make(), images, device="meta", out=tmp_path, **BRIEF | options)
    assert (result.deployment.device, result.target_met) == ("meta", True)
    assert result.recovery.epochs > 0


@pytest.mark.parametrize(
    ("make", "options"),
    [
        slow(lambda: tiny_vit(depth=2), {"train_device": "meta", "runtime": "onnx", "levers": "depth,bits"}),
        slow(tiny_resnet, {"train_device": "meta", "env": JOINT_ENV, "img_size": 32, "levers": "width"}),
        slow(lambda: tiny_vit(depth=2), {"train_device": "cpu", "device": "meta", "levers": "depth"}),
    ],
    ids=["int8-on-cpu", "cnn-on-cpu", "trained-on-cpu"],
)
def test_a_run_trains_on_one_device_and_is_timed_on_another(make, options, images, tmp_path, monkeypatch):
    trained_on, timed_on, step, timer = set(), set(), Trainer.step, TorchEngine.timer

    def record_step(trainer, rate_share):
        trained_on.add(next(trainer._model.parameters()).device.type)
        step(trainer, rate_share)

    def record_timer(engine, batch):
        timed_on.add(next(engine.model.parameters()).device.type)
        return timer(engine, batch)

    monkeypatch.setattr(Trainer, "step", record_step)
    monkeypatch.setattr(TorchEngine, "timer", record_timer)
    target = {"fewer_params": 20} if "env" in options else {"budget": 2}
    flags = BRIEF | {"runtime": "torch", "speedup": None, "device": "cpu"} | target | options
    with meta_device():
        result = vitprune.compress(make(), images, out=tmp_path, **flags)
    assert (result.deployment.device, result.target_met) == (flags["device"], True)
    assert trained_on == {flags["train_device"]}
    assert timed_on == ({flags["device"]} if flags["runtime"] == "torch" else set())
