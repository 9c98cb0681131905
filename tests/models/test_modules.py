"""Modules as training left them."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import vitprune
from tests.helpers import random_images, randomise, slow, tiny_vit
from tests.test_failed_runs import follow
from vitprune import Plan


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 8, 3))
        self.fc = nn.Linear(8, 3)

    def forward(self, images):
        return self.fc(self.body(images).mean((2, 3)))


class TrainsSilently(Net):
    def train(self, mode=True):
        super().train(mode)


class KeepsFeatures(Net):
    def forward(self, images):
        self.features = self.body(images)
        self.by_name = {"pooled": [self.features.mean((2, 3))]}
        return self.fc(self.by_name["pooled"][0])


class Squeezes(Net):
    def forward(self, images):
        return self.fc(self.body(images).mean((2, 3), keepdim=True).squeeze())


def masked():
    prune.l1_unstructured((model := Net()).body[0], "weight", 0.5)
    return model


@pytest.mark.parametrize("make", [TrainsSilently, slow(KeepsFeatures), slow(Squeezes), masked])
def test_the_module_is_pruned_trained_and_loaded_again_and_stays_as_it_was(make, tmp_path):
    randomise(dense := make(), 0)
    images = random_images(40, 8)
    before, data = dense(images), torch.utils.data.TensorDataset(images)
    options = {
        "env": "JointCompress-v0",
        "batch_size": 1,
        "epochs": 1,
        "max_drop": 100,
        "skip_accuracy_check": True,
    }
    result = follow(tmp_path, data, Plan(widths={"body.0": 12}), dense, **options)
    pruned = vitprune.load(result.folder, dense=dense)
    assert pruned.body[0].out_channels == 12
    assert torch.equal(dense(images), before)
    assert (pruned(images[:1]) - before[:1]).abs().max() < 0.25 * before.abs().max()
    assert pruned(images[:1]).shape == (1, 3)


def test_accelerates_mixed_precision_is_taken_off():
    accelerate = pytest.importorskip("accelerate")
    images, expected = random_images(3), tiny_vit()(random_images(3))
    try:
        wrapped = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(tiny_vit())
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert torch.equal(vitprune.apply(wrapped, Plan())(images), expected)
    assert not torch.equal(wrapped(images), expected)
