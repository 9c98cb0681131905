"""A small model that has learned twelve colours, and what a run measures of it."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from tests.helpers import FLAT, TINY_NAME
from vitprune.budget import choose_budget
from vitprune.core.config import Config
from vitprune.core.progress import SILENT, Progress
from vitprune.core.storage import coerce
from vitprune.evaluator.evaluator import Evaluator
from vitprune.evaluator.label_check import check_labels
from vitprune.loading.load import load
from vitprune.workload import Objects

COLOURS = np.array(list(product((40, 130, 220), (50, 200), (50, 200))), dtype=np.uint8)
NAMES = [f"class_{letter}" for letter in "abcdefghijkl"]
ARGUMENTS = FLAT | {"num_classes": len(COLOURS)}
# The test images of this class are of another's colour, so that no accuracy is simply 100.
MISLABELLED, ACCURACY = 5, pytest.approx(100 * 11 / 12)


class Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += text + "\n"


@cache
@torch.enable_grad()
def trained():
    torch.manual_seed(0)
    model = timm.create_model(TINY_NAME, **ARGUMENTS)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    pixels, labels = torch.tensor(COLOURS / 127.5 - 1).float()[..., None, None], torch.arange(len(COLOURS))
    for _ in range(250):
        images = (
            pixels + 0.05 * torch.randn(len(COLOURS), 3, 1, 1) + 0.05 * torch.randn(len(COLOURS), 3, 16, 16)
        )
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


def save_png(image, stem):
    image.save(stem.with_suffix(".png"))


def write_folder(root, names=NAMES, splits=("train", "val", "test"), save=save_png):
    rng = np.random.default_rng(0)
    for split, count in zip(splits, (2, 8, 2), strict=True):
        for index, name in enumerate(names):
            colour = COLOURS[0 if (index, split) == (MISLABELLED, splits[2]) else index]
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = (colour + rng.integers(-4, 5, (16, 16, 3))).astype(np.uint8)
                save(Image.fromarray(pixels), root / split / name / str(number))
    return root


def open_evaluator(data, progress=SILENT, transform=None, **options):
    """With the trained model, unless the options name a checkpoint."""
    module = None if "checkpoint" in options else trained()
    config = coerce(Config, {"model": TINY_NAME, "model_kwargs": ARGUMENTS, "data": data} | options)
    workload = load(config, progress, Objects(module, None, transform))
    return Evaluator(workload, choose_budget(workload, config, config.levers), progress)


@torch.no_grad()
def dense_accuracy(data, progress=SILENT, **options):
    evaluator = open_evaluator(data, progress, **options)
    check_labels(evaluator.workload, evaluator.teacher.selection)
    workload = evaluator.workload
    assert not workload.needs_head
    picks = workload.dense(workload.test.batch(len(workload.test))).argmax(dim=1)
    return 100 * float((picks == torch.tensor(workload.test.labels)).double().mean())
