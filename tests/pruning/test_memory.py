"""Running out of memory, and reading ahead."""

import copy
import itertools
import os
import time

import pytest
import torch
from torch.utils.data import TensorDataset

from tests.helpers import random_images, tiny_vit
from vitprune import Plan
from vitprune.cli import main
from vitprune.core.progress import SILENT
from vitprune.pruning import feeding
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.distil import DistilOptions, Lessons, distil
from vitprune.pruning.families import adapt
from vitprune.pruning.score import Reference, run_over
from vitprune.stages.lab import Lab

IMAGES = TensorDataset(random_images(37), torch.arange(37) % 5)


def test_a_batch_is_halved_until_it_fits_and_stays_so():
    sizes = []

    def cramped(batch):
        sizes.append(len(batch))
        if len(batch) > 5:
            raise torch.OutOfMemoryError
        return batch.mean(dim=(2, 3))

    assert torch.equal(run_over(cramped, IMAGES, "cpu")[0], IMAGES.tensors[0].mean(dim=(2, 3)))
    assert sizes == [16, 8, *[4] * 9, 1]


@pytest.mark.parametrize(
    ("message", "sizes"), [("MPS backend out of memory", [16, 8, 4, 2, 1]), ("bug", [16])]
)
def test_an_error_that_no_smaller_batch_mends_is_raised(message, sizes):
    tried = []

    def failing(batch):
        tried.append(len(batch))
        raise RuntimeError(message)

    with pytest.raises(RuntimeError, match=message):
        run_over(failing, IMAGES, "cpu")
    assert tried == sizes


def test_finetuning_that_runs_out_of_memory_in_the_backward_pass_learns_the_same():
    surgeon, (pixels, labels) = Surgeon(tiny_vit().requires_grad_(False)), IMAGES.tensors
    lessons = Lessons(IMAGES, *adapt(surgeon.dense).features_and_logits(pixels), None)
    roomy = surgeon.cut(Plan((1,), (2,)), surgeon.identity_stand_ins())
    cramped, refused = copy.deepcopy(roomy), []

    def overflow(gradient):
        if len(gradient) > 5:
            refused.append(len(gradient))
            raise torch.OutOfMemoryError

    def watch(block, inputs, output):
        if output.requires_grad:
            output.register_hook(overflow)

    def judge(model):
        return Reference(lessons.logits, -torch.ones_like(labels)).score(run_over(model, IMAGES, "cpu")[0])

    cramped.blocks[0].register_forward_hook(watch)
    before = judge(roomy)
    errors = [
        distil(model, lessons, judge, before, DistilOptions(2), SILENT).score.logit_error
        for model in (roomy, cramped)
    ]
    assert refused == [16, 8]
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)
    assert errors[0] < 0.99 * before.logit_error


def test_a_run_that_cannot_fit_names_the_flags(model_flags, images, tmp_path, monkeypatch, capsys):
    def overflow(lab):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Lab, "check_labels", overflow)
    assert main(["run", *model_flags, "--data", str(images), "--out", str(tmp_path)]) == 1
    assert "ran out of memory. Lower --batch-size" in capsys.readouterr().err


def test_readers_keep_the_order_and_stay_only_a_little_ahead(monkeypatch, tmp_path):
    def read(key):
        (tmp_path / str(key)).touch()
        return torch.tensor(key), torch.tensor(os.getpid())

    monkeypatch.setattr(feeding, "readers", lambda device, images: 1)
    batches = feeding.feed(read, itertools.count(), torch.device("cpu"), 0)
    keys, readers = zip(*itertools.islice(batches, 5), strict=True)
    time.sleep(0.5)
    assert keys == tuple(range(5))
    assert os.getpid() not in readers
    assert 5 < len(list(tmp_path.iterdir())) < 10
