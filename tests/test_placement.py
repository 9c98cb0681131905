"""Every stage's device placement, on the `meta` device in place of a GPU."""

import pytest
import torch

import vitprune
from tests.helpers import random_images, slow, tiny_vit
from tests.joint_models import tiny_resnet
from tests.meta_device import meta_device
from vitprune import Plan
from vitprune.core.config import JOINT_ENV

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
        slow(tiny_resnet, {"env": JOINT_ENV, "img_size": 32, "levers": "width"}),
    ],
    ids=["sites", "layers", "paper", "cnn"],
)
def test_a_whole_run_keeps_its_tensors_on_the_device(make, options, images, tmp_path):
    with meta_device():
        result = vitprune.compress(make(), images, device="meta", out=tmp_path, **BRIEF | options)
    assert (result.deployment.device, result.target_met) == ("meta", True)
    assert result.recovery.epochs > 0
