"""A delivered model in its user's hands: its labels, its preprocessing, `predict` and the script."""

import io
import json
import os
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.layers import freeze_batch_norm_2d
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.ops import FrozenBatchNorm2d

import vitprune
from tests.helpers import random_images, randomise, write_images
from tests.sources import Source, of_transformers
from tests.test_package import WITHOUT_TORCH
from tests.test_sources import follow
from vitprune import Plan
from vitprune.cli import main
from vitprune.core.config import JOINT_ENV

PROCESSOR = {"size": {"shortest_edge": 35}, "crop_size": 32, "image_mean": [0.2, 0.3, 0.4]}
CONFIGS = {
    "classify": {},
    "one-logit": {"id2label": {0: "red"}, "problem_type": "multi_label_classification"},
    "multi-label": {"problem_type": "multi_label_classification"},
    "regression": {"id2label": {0: "age", 1: "height"}, "problem_type": "regression"},
}


@pytest.fixture(scope="module")
def delivered(tmp_path_factory):
    """The run of an empty plan, the user's own pipeline, and an image."""

    @cache
    def deliver(task):
        folder = tmp_path_factory.mktemp(task)
        model, processor = (
            of_transformers("dinov2", **CONFIGS[task]),
            transformers.BitImageProcessorPil(**PROCESSOR),
        )
        model.save_pretrained(folder / "model")
        processor.save_pretrained(folder / "model")
        for name in ("red", "white") if task == "one-logit" else ("",):
            write_images(folder / "photos" / name, 10)
        follow(Source(folder / "model", None), Plan(), folder / "photos", folder, skip_accuracy_check=True)
        Image.open(next((folder / "photos").rglob("*.png"))).resize((70, 41)).save(folder / "wide.png")
        pipeline = transformers.pipeline("image-classification", model=model, image_processor=processor)
        return folder / "run", pipeline, str(folder / "wide.png")

    return deliver


def scores(pipeline, image):
    return {each["label"]: each["score"] for each in pipeline(image)}


@pytest.mark.parametrize("task", CONFIGS)
def test_pipeline_answers_as_with_the_users_model(delivered, task):
    run, original, image = delivered(task)
    model = vitprune.load(run, as_transformers=True)
    pipeline = transformers.pipeline(
        "image-classification", model=model, image_processor=model.image_processor
    )
    assert scores(pipeline, image) == pytest.approx(scores(original, image), abs=1e-4)


@pytest.mark.parametrize("task", CONFIGS)
def test_predict_and_the_script_answer_as_the_users_pipeline(delivered, task, capsys):
    run, original, image = delivered(task)
    expected = scores(original, image)
    capsys.readouterr()
    assert main(["predict", str(run), image, "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)
    if task == "regression":
        assert found["values"] == pytest.approx(expected, abs=1e-4)
    elif task == "multi-label":
        assert found["labels"] == pytest.approx({k: v for k, v in expected.items() if v > 0.5}, abs=1e-4)
    else:
        expected |= {"white": 1 - expected["red"]} if task == "one-logit" else {}
        assert found["label"] == max(expected, key=expected.get)
        assert found["probability"] == pytest.approx(max(expected.values()), abs=1e-4)
    assert main(["predict", str(run), image]) == 0
    printed = subprocess.check_output(
        [sys.executable, "-c", WITHOUT_TORCH, run / "predict.py", image], text=True
    )
    for ours, scripts in zip(capsys.readouterr().out.split(), printed.split(), strict=True):
        assert ours == scripts or float(ours) == pytest.approx(float(scripts), abs=1e-4)


def test_script_scales_a_16_bit_image_as_predict_does(delivered, tmp_path, capsys):
    run, image = delivered("classify")[0], tmp_path / "deep.png"
    Image.fromarray(np.random.default_rng(0).integers(300, 20_000, (40, 40), np.uint16)).save(image)
    capsys.readouterr()
    main(["predict", str(run), str(image)])
    assert (
        subprocess.check_output([sys.executable, run / "predict.py", image], text=True)
        == capsys.readouterr().out
    )


def test_character_that_the_output_cannot_encode_is_escaped(delivered, tmp_path, monkeypatch):
    run, _, original = delivered("classify")
    image = shutil.copy(original, tmp_path / "\u732b.png")
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["predict", str(run), str(image)]) == 0
    printed = subprocess.check_output(
        [sys.executable, run / "predict.py", image], env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert rb"\u732b.png" in output.buffer.getvalue()
    assert rb"\u732b.png" in printed


def test_timm_finds_the_models_own_preprocessing_and_labels(delivered):
    model = vitprune.load(delivered("classify")[0])
    config = timm.data.resolve_model_data_config(model)
    assert (config["input_size"], config["mean"]) == ((3, 32, 32), (0.2, 0.3, 0.4))
    assert config["crop_pct"] == pytest.approx(32 / 35)
    assert model.pretrained_cfg["label_names"] == ["blue", "green", "red"]


def test_model_card_states_the_measured_figures(delivered):
    run = delivered("classify")[0]
    speedup = json.loads((run / "result.json").read_text())["speedup"]["measured"]
    assert f"{speedup:.2f}x" in (run / "README.md").read_text()


class Supervised(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = freeze_batch_norm_2d(
            nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU())
        )
        self.second = timm.layers.Conv2dSame(16, 8, 5, 2)
        self.auxiliary, self.head = nn.Linear(16, 3), nn.Linear(8, 3)

    def forward(self, images):
        early = self.first(images)
        logits = self.head(self.second(early).mean(dim=(2, 3)))
        return (logits, self.auxiliary(early.mean(dim=(2, 3)))) if self.training else logits


def test_module_with_an_auxiliary_head_frozen_norms_and_same_padding_trains_on(tmp_path):
    images, search = (
        random_images(40, 8),
        {"algo": "greedy", "compare": "none", "evaluations": 1, "epochs": 0},
    )
    options = {"env": JOINT_ENV, "fewer_params": 85, "num_threads": 1, "runtime": "torch", **search}
    result = vitprune.compress(
        randomise(Supervised()), TensorDataset(images), skip_accuracy_check=True, out=tmp_path, **options
    )
    model = vitprune.load(tmp_path, Supervised()).train()
    assert model.auxiliary.in_features == result.plan.widths["first.0"] < 16
    assert isinstance(model.first[1], FrozenBatchNorm2d)
    assert [each.shape for each in model(images)] == [torch.Size([40, 3])] * 2
