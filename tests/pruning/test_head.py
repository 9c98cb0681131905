import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from tests.helpers import random_images, tiny_vit
from tests.joint_models import open_evaluator
from vitprune.core.progress import SILENT
from vitprune.evaluator import teacher, testing
from vitprune.pruning import head
from vitprune.runtimes.eager import TorchEngine


def test_discriminants_are_as_accurate_and_as_calibrated_as_the_regression(monkeypatch):
    torch.manual_seed(0)
    labels, means, mixing = torch.arange(3000) % 30, torch.randn(30, 16), torch.randn(16, 16)
    features, figures = (means[labels] + 1.2 * torch.randn(3000, 16)) @ mixing + 5, []
    for most in (30, 29):
        monkeypatch.setattr(head, "MAX_REGRESSED_CLASSES", most)
        head.fit_heads([layer := nn.Linear(16, 31)], features[:600], labels[:600])
        logits = layer(features[600:]).detach()
        figures.append(
            (
                (logits.argmax(1) == labels[600:]).float().mean(),
                functional.cross_entropy(logits, labels[600:]),
            )
        )
    assert figures[1][0] > figures[0][0] - 0.02 and figures[1][1] < 1.1 * figures[0][1]


@pytest.mark.parametrize("classes", [0, 5])
def test_logits_on_demand_are_the_stored_ones(classes, monkeypatch):
    data, found = TensorDataset(random_images(50), torch.arange(50) % 5), []
    for most in (5, 4):
        monkeypatch.setattr(teacher, "MAX_STORED_CLASSES", most)
        logits = open_evaluator(tiny_vit(num_classes=classes), data).teacher.targets({}).logits
        assert torch.is_tensor(logits) == (most == 5)
        found.append(logits[torch.arange(30)])
    torch.testing.assert_close(*found)


def test_a_test_in_parts_gives_the_figures_of_a_whole_one(monkeypatch):
    workload = open_evaluator(tiny_vit(), TensorDataset(random_images(200), torch.arange(200) % 5)).workload
    models = [testing.Model(TorchEngine(tiny_vit(seed=seed)), "", None, 16) for seed in range(3)]
    whole = testing.compare(*models, workload, SILENT)
    monkeypatch.setattr(testing, "MAX_OUTPUTS", 1)
    parts = testing.compare(*models, workload, SILENT)
    assert (parts.drop_points, parts.changes, parts.baseline_accuracy) == (
        whole.drop_points,
        whole.changes,
        whole.baseline_accuracy,
    )
