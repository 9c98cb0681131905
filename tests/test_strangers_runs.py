"""A run's folder may come from anyone."""

import copy
import json
import random
import shutil
from contextlib import suppress

import pytest
import torch
from PIL import Image

import vitprune
from tests.helpers import ROOT, write_images
from vitprune import InputError, Plan
from vitprune.cli import main
from vitprune.core.card import Architecture
from vitprune.core.storage import read_json
from vitprune.models import architecture
from vitprune.models.arguments import check_arguments

FIXTURES = ROOT / "tests" / "fixtures"
SWIN = {
    "name": "swin_tiny_patch4_window7_224",
    "arguments": {"img_size": 28672, "embed_dim": 6, "num_heads": [1] * 4},
}
EDITS = {
    "a file outside": (("architecture", "arguments", "checkpoint_path"), "../other.pth"),
    "a nested file": (("architecture", "arguments", "pretrained_cfg_overlay"), {"file": "../other.pth"}),
    "an unknown argument": (("architecture", "arguments", "colour"), 1),
    "a device": (("architecture", "arguments", "device"), "cpu"),
    "many blocks": (("architecture", "arguments", "depth"), 1_000_000),
    "many stages": (("architecture",), {"name": "resnet18", "arguments": {"layers": [1_000_000, 1, 1, 1]}}),
    "many deep stages": (("architecture",), {"name": "convnext_atto", "arguments": {"depths": [10**6] * 20}}),
    "wide": (("architecture", "arguments", "embed_dim"), 13_000),
    "large buffers": (("architecture",), SWIN),
    "a large plan": (("plan", "image_size"), 4_000),
    "a large input": (("preprocessing", "input_size"), [3, 16_000, 16_000]),
}
LATE_EDITS = {
    "another input": (("preprocessing", "input_size"), [3, 20, 20]),
    "a negative epsilon": (("architecture", "norm_eps"), -1e9),
    "no spread": (("preprocessing", "std"), [0, 0, 0]),
}
VALUES = [None, True, -1, 0, 1, 3, 17, 5_000, 10**12, 0.5, -0.5, "", "x", "avg", [], [1], [2, 2], [[1]], {}]


def edited(card, path, value):
    card = owner = copy.deepcopy(card)
    for key in path[:-1]:
        owner = owner[key]
    owner[path[-1]] = value
    return card


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def copied(name, tmp_path):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    return run, json.loads((run / "model.json").read_text())


@pytest.mark.parametrize("name", [*EDITS, *LATE_EDITS])
@pytest.mark.slow
def test_an_edited_card_is_refused_and_one_that_asks_for_memory_before_any_is_taken(
    name, tmp_path, monkeypatch
):
    run, card = copied("run-v1", tmp_path)
    (run / "model.json").write_text(json.dumps(edited(card, *(EDITS | LATE_EDITS)[name])))
    built, real = [], architecture.create
    monkeypatch.setattr(
        architecture, "create", lambda each: built.append(each) or name in EDITS or real(each)
    )
    with pytest.raises(InputError, match=r"model\.json"):
        vitprune.load(run)
    assert not built or name in LATE_EDITS


@pytest.mark.parametrize("quantized", [{}, {"linear_precision": "int8"}])
def test_too_few_labels_are_refused_whichever_file_predicts(quantized, tmp_path, capsys):
    run, card = copied("run-v1", tmp_path)
    card |= {"labels": ["a"], "class_ids": ["a"], "plan": card["plan"] | quantized}
    (run / "model.json").write_text(json.dumps(card))
    write_images(tmp_path, 1)
    assert main(["predict", str(run), str(tmp_path / "0.png")]) == 2
    assert "1 label(s) for 5 outputs" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run-v1", "run-v1-joint", "run-v1-swin"])
@pytest.mark.slow
def test_any_card_gives_our_own_error_or_a_model_that_runs(name, tmp_path):
    (run, card), rng, refused = copied(name, tmp_path), random.Random(0), 0
    for _ in range(60):
        changed = edited(card, rng.choice(list(paths_in(card))), rng.choice(VALUES))
        (run / "model.json").write_text(json.dumps(changed))
        refused += 1
        with suppress(InputError):
            model = vitprune.load(run)
            assert model(torch.zeros(1, *model.pretrained_cfg["input_size"])).isfinite().all()
            refused -= 1
    assert 30 < refused < 60


def test_a_regnet_has_an_outline_and_any_word_may_name_a_class():
    regnet = architecture.build_on_meta(Architecture("regnet_y_400mf", {}, library="torchvision"), 1000)
    assert sum(each.numel() for each in regnet.parameters()) == 4_344_144
    check_arguments(Architecture("ResNet", {"label2id": {"cat": 0, "device": 1}}, library="transformers"))


@pytest.mark.parametrize("item", [0, "x"])
def test_a_huge_plan_is_refused_unread(item, tmp_path):
    (path := tmp_path / "plan.json").write_text(json.dumps({"format_version": 1, "gelu": [item] * 600_000}))
    with pytest.raises(InputError, match="may have 1 MB"):
        read_json(path, Plan)
    with pytest.raises(InputError, match="over 500,000 values"):
        read_json(path, vitprune.Result)


def test_an_image_of_absurd_shape_is_named(tmp_path, capsys):
    Image.new("L", (1, 80_000)).save(tmp_path / "thin.png")
    assert main(["predict", str(FIXTURES / "run-v1"), str(tmp_path / "thin.png")]) == 2
    assert "thin.png: one side is over" in capsys.readouterr().err
