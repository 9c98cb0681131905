"""What a finetuning trains on beyond the calibration images: crops, and unlabelled images."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.helpers import tiny_vit, write_images
from tests.joint_models import tiny_resnet
from tests.models.trained import Notes, open_evaluator, write_folder
from vitprune import InputError, Plan
from vitprune.budget import choose_budget
from vitprune.core.config import JOINT_ENV, Config
from vitprune.data.labels import LabelFormat
from vitprune.evaluator.evaluator import Evaluator
from vitprune.loading.data import open_splits, with_unlabelled
from vitprune.loading.load import load
from vitprune.pruning.recipes.quick import QuickRecipe
from vitprune.pruning.trainer import TrainOptions
from vitprune.workload import Objects


def seen_by(monkeypatch):
    batches, real = [], QuickRecipe.loss

    def record(self, images, rows):
        batches.append((images, rows, (self._targets.features[rows], self._targets.logits[rows])))
        return real(self, images, rows)

    monkeypatch.setattr(QuickRecipe, "loss", record)
    return batches


@pytest.mark.parametrize(
    ("model", "plan", "options"),
    [
        (tiny_vit, Plan(gelu=(1,)), {}),
        (tiny_resnet, Plan(widths={"layer4.0.conv2": 16}), {"img_size": 32}),
    ],
)
def test_every_view_is_trained_on_once_with_the_dense_models_outputs_for_it(
    model, plan, options, images, monkeypatch
):
    config = Config.of({"env": JOINT_ENV, "data": images, **options})
    workload = load(config, given=Objects(model()))
    evaluator = Evaluator(workload, replace(choose_budget(workload, config, config.levers), views=3))
    candidate, batches = evaluator.candidate(plan), seen_by(monkeypatch)
    evaluator.train(candidate.model, plan, candidate.score, TrainOptions(3))
    assert sorted(torch.cat([rows for _, rows, _ in batches]).tolist()) == list(range(3 * 90))
    for pixels, _, (_, logits) in batches:
        torch.testing.assert_close(logits, workload.dense(pixels), atol=1e-3, rtol=1e-3)


def test_unlabelled_images_are_trained_on_but_no_copy_of_a_test_image(images, tmp_path, monkeypatch):
    write_images(tmp_path / "more", 7, (120, 120, 120))
    shutil.copy(next((images / "test" / "red").iterdir()), tmp_path / "more" / "leak.png")
    evaluator = open_evaluator(images, notes := Notes(), unlabelled=tmp_path / "more")
    evaluator.budget = replace(evaluator.budget, views=3)
    vars(evaluator).pop("teacher", None)
    assert "takes up to 7 unlabelled images. 1 more are left out" in notes.text
    candidate, batches = evaluator.candidate(plan := Plan(gelu=(1,))), seen_by(monkeypatch)
    evaluator.train(candidate.model, plan, candidate.score, TrainOptions(3))
    assert sorted(torch.cat([rows for _, rows, _ in batches]).tolist()) == list(range(3 * (90 + 7)))
    for pixels, _, (_, logits) in batches:
        torch.testing.assert_close(logits, evaluator.workload.dense(pixels), atol=1e-3, rtol=1e-3)


def test_the_first_unlabelled_images_come_from_every_subfolder(images, tmp_path):
    for name in ("early", "late"):
        write_images(tmp_path / name, 20, (120, 120, 120) if name == "early" else (60, 60, 60))
    config = Config.of({"data": images, "unlabelled": tmp_path})
    kept = with_unlabelled(open_splits(config, Notes(), LabelFormat()), config, Notes()).unlabelled
    assert {Path(each.name).parent.name for each in kept[:10]} == {"early", "late"}


def test_a_large_test_split_is_read_whole_to_find_its_copies(images, monkeypatch):
    monkeypatch.setattr("vitprune.data.listing.MAX_CHECKED_AT_ONCE", 0)
    monkeypatch.setattr("vitprune.data.listing.CHECKED_AHEAD", 2)
    config = Config.of({"data": images, "unlabelled": images / "test"})
    assert not with_unlabelled(open_splits(config, Notes(), LabelFormat()), config, Notes()).unlabelled


def test_a_folder_without_images_is_named(images, tmp_path):
    with pytest.raises(InputError, match=r"--unlabelled .* no folder with images"):
        open_evaluator(images, unlabelled=tmp_path)


@pytest.mark.parametrize(("relative_error", "share"), [(0, 0.05), (0.1, 0.2), (0.5, 1), (3, 1)])
def test_adams_first_step_follows_the_models_error(relative_error, share, tmp_path):
    evaluator = open_evaluator(write_folder(tmp_path))
    candidate = evaluator.candidate(plan := Plan(gelu=(1,)))
    dense = evaluator.teacher.selection.dense_logits
    constant = evaluator.teacher.selection.score(dense.mean(dim=0).expand_as(dense))
    error_of_constant = (constant.logit_errors**2).mean() ** 0.5

    def first_step(error):
        model, steps = copy.deepcopy(candidate.model), []
        weight = model.blocks[0].mlp.fc1.weight
        start = weight.detach().clone()
        before = replace(candidate.score, logit_errors=np.full(len(dense), error * error_of_constant))
        with register_optimizer_step_post_hook(lambda *_: steps.append((weight - start).abs().max().item())):
            evaluator.train(model, plan, before, TrainOptions(1))
        return steps[0]

    assert first_step(relative_error) == pytest.approx(share * first_step(100), rel=0.02)
