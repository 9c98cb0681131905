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
from vitprune.compression import opening
from vitprune.core.progress import SILENT
from vitprune.pruning import batches as reading
from vitprune.pruning.batches import run_over
from vitprune.pruning.families import adapt
from vitprune.pruning.metrics import Reference
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.recipes.quick import QuickRecipe, TeacherOutputs
from vitprune.pruning.trainer import Checkpoint, Trainer, TrainOptions

IMAGES = TensorDataset(random_images(37), torch.arange(37) % 5)


def test_a_batch_is_halved_until_it_fits_and_stays_so():
    sizes = []

    def limited(batch):
        sizes.append(len(batch))
        if len(batch) > 5:
            raise torch.OutOfMemoryError
        return batch.mean(dim=(2, 3))

    assert torch.equal(run_over(limited, IMAGES, "cpu")[0], IMAGES.tensors[0].mean(dim=(2, 3)))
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
    pruner, (pixels, labels) = Pruner(tiny_vit().requires_grad_(False)), IMAGES.tensors
    targets = TeacherOutputs(*adapt(pruner.dense).features_and_logits(pixels), None)
    unlimited = pruner.prune(Plan((1,), (2,)), pruner.identity_replacements())
    limited, refused = copy.deepcopy(unlimited), []

    def overflow(gradient):
        if len(gradient) > 5:
            refused.append(len(gradient))
            raise torch.OutOfMemoryError

    def watch(block, inputs, output):
        if output.requires_grad:
            output.register_hook(overflow)

    def validate(model):
        return Reference(targets.logits, -torch.ones_like(labels)).score(run_over(model, IMAGES, "cpu")[0])

    limited.blocks[0].register_forward_hook(watch)
    before = validate(unlimited)
    errors = [
        Trainer(model, before, QuickRecipe(model, IMAGES, targets, 0), TrainOptions(2), SILENT)
        .train(validate, Checkpoint())[0]
        .logit_error
        for model in (unlimited, limited)
    ]
    assert refused == [16, 8]
    assert errors[1] == pytest.approx(errors[0], rel=1e-3)
    assert errors[0] < 0.99 * before.logit_error


def test_a_run_that_cannot_fit_names_the_flags(model_flags, images, tmp_path, monkeypatch, capsys):
    def overflow(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(opening, "check_labels", overflow)
    assert main(["run", *model_flags, "--data", str(images), "--out", str(tmp_path)]) == 1
    assert "ran out of memory. Lower --batch-size" in capsys.readouterr().err


def test_readers_keep_the_order_and_stay_only_a_little_ahead(monkeypatch, tmp_path):
    def read(key):
        (tmp_path / str(key)).touch()
        return torch.tensor(key), torch.tensor(os.getpid())

    monkeypatch.setattr(reading, "readers", lambda device, images: 1)
    batches = reading.feed(read, itertools.count(), torch.device("cpu"), 0)
    keys, readers = zip(*itertools.islice(batches, 5), strict=True)
    time.sleep(0.5)
    assert keys == tuple(range(5))
    assert os.getpid() not in readers
    assert 5 < len(list(tmp_path.iterdir())) < 10


@pytest.mark.parametrize(("platform", "count"), [("linux", 3), ("darwin", 0), ("win32", 0)])
def test_readers_are_forked_on_linux_alone(monkeypatch, platform, count):
    monkeypatch.setattr(reading.sys, "platform", platform)
    with reading.reader_count(3):
        assert reading.readers(torch.device("cpu"), 10_000) == count
