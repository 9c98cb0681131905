from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from tests.helpers import random_images, tiny_vit
from tests.models.trained import open_evaluator
from vitprune import budget
from vitprune.core.config import Config
from vitprune.core.progress import SILENT
from vitprune.core.sequence import worst_case_drop
from vitprune.loading.load import load
from vitprune.workload import Objects


@pytest.mark.parametrize("least_width", [8, 128])
@pytest.mark.parametrize("gain", [0.1, 10])
def test_precision_follows_the_width_and_not_a_timing(images, monkeypatch, least_width, gain):
    workload = open_evaluator(images).workload
    monkeypatch.setattr(budget, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(budget, "bfloat16_holds", lambda *_: True)
    monkeypatch.setattr(budget, "MIN_BFLOAT16_WIDTH", least_width)
    monkeypatch.setattr(budget, "_seconds_per_image", lambda _, bfloat16: 1e-3 / (gain if bfloat16 else 1))
    assert budget.choose_budget(workload, Config(), ["depth"]).bfloat16 == (least_width == 8)


def test_counts_grow_with_the_time_and_a_given_plan_gets_as_many_as_a_searched_one(
    images, monkeypatch, tmp_path
):
    workload = open_evaluator(images).workload
    monkeypatch.setattr(budget, "_seconds_per_image", lambda *_, **__: 0.1)
    config = Config.of({"optimize": True, "speedup": 2})
    short, long = (budget.choose_budget(workload, config, ["depth"], seconds) for seconds in (200, 2_000))
    for name in ("repair_images", "selection_images", "views", "probes", "search_effort"):
        assert getattr(short, name) < getattr(long, name)
    assert budget.choose_budget(workload, replace(config, plan=tmp_path), ["depth"], 200) == short


def test_the_baselines_table_follows_the_time_and_not_the_limit(images, monkeypatch):
    workload = open_evaluator(images).workload
    monkeypatch.setattr(budget, "_seconds_per_image", lambda *_, **__: 0.1)
    tight, loose = (Config.of({"optimize": True, "max_drop": each}) for each in (0.5, 5))
    counts = [
        budget.choose_budget(workload, config, ["depth"], seconds).table_images
        for config, seconds in ((tight, 600), (loose, 600), (loose, 3_000))
    ]
    assert counts[0] == counts[1] < counts[2]


@pytest.mark.parametrize("max_drop", [0.5, 1, 3])
def test_a_short_time_leaves_enough_selection_images_to_confirm_the_limit(images, monkeypatch, max_drop):
    workload, config = open_evaluator(images).workload, Config.of({"optimize": True, "max_drop": max_drop})
    monkeypatch.setattr(budget, "_seconds_per_image", lambda *_, **__: 10)
    dense = np.ones(budget.choose_budget(workload, config, ["depth"], 60).selection_images, dtype=bool)
    assert worst_case_drop(dense, np.arange(len(dense)) > 0) <= max_drop


def test_only_labels_call_for_training_images_of_every_class(monkeypatch):
    monkeypatch.setattr(budget, "_seconds_per_image", lambda *_, **__: 10)
    config, pixels = Config.of({"in_memory_model": True, "skip_accuracy_check": True}), random_images(200)
    counts = [
        budget.choose_budget(
            load(config, SILENT, Objects(tiny_vit(num_classes=50), data)), config, ["depth"], 60
        ).training_images
        for data in (TensorDataset(pixels), TensorDataset(pixels, torch.arange(200) % 50))
    ]
    assert counts == [64, 200]
