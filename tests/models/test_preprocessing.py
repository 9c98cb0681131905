"""The stored preprocessing is the user's own, and one that was only assumed is put to the test."""

import argparse
import json
import runpy
from dataclasses import asdict, replace

import numpy as np
import pytest
import timm.data
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from tests.helpers import tiny_vit
from tests.models.trained import ACCURACY, NAMES, dense_accuracy, open_evaluator, trained, write_folder
from tests.test_failed_runs import follow, printed
from vitprune import InputError, VitpruneError
from vitprune.core.card import CROP_MODES, Preprocessing
from vitprune.core.config import Config
from vitprune.data.images import evaluation_transform
from vitprune.evaluator import script_check
from vitprune.loading.load import load
from vitprune.models import repository
from vitprune.models.processors import read_processor
from vitprune.store import script as serving
from vitprune.workload import Objects

MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))


@pytest.mark.parametrize("mode", CROP_MODES.values())
@pytest.mark.parametrize(
    ("size", "crop_pct"), [((3, 32, 32), 0.875), ((3, 24, 40), 1.0), ((1, 21, 21), 1.15)]
)
def test_our_preprocessing_is_timms_bit_for_bit(mode, size, crop_pct):
    settings = Preprocessing(size, MEAN[: size[0]], STD[: size[0]], crop_pct, mode)
    theirs = timm.data.create_transform(**{key: each for key, each in asdict(settings).items() if each})
    for shape in ((90, 61), (50, 77), (64, 64), (20, 27)):
        image = noise(shape).convert("L" if size[0] == 1 else "RGB")
        assert torch.equal(evaluation_transform(settings)(image), theirs(image))


TO_TENSOR = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
STORABLE = {
    "squashed": [transforms.Resize((16, 16)), *TO_TENSOR],
    "cropped": [transforms.Resize(20), transforms.CenterCrop(16), *TO_TENSOR],
    "reversed": [transforms.Resize((16, 16)), transforms.ToTensor(), lambda pixels: pixels.flip(0)],
}
UNSTORABLE = {
    "gamma": [transforms.Resize((16, 16)), transforms.ToTensor(), torch.sqrt],
    "a corner, as an image": [lambda image: image.crop((0, 0, 16, 16))],
}


@pytest.mark.parametrize("name", STORABLE | UNSTORABLE)
def test_a_datasets_preprocessing_is_stored_only_if_it_gives_the_same_tensors(name, tmp_path):
    for index in range(12):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        noise((30 + index, 41), index).save(folder / f"{index}.png")
    dataset = Subset(ImageFolder(tmp_path, transforms.Compose((STORABLE | UNSTORABLE)[name])), range(12))
    card = load(Config(in_memory_data=True), given=Objects(tiny_vit(num_classes=2), dataset)).card
    assert card.own_transform == (name in UNSTORABLE) == (not card.preprocessing.mean)
    if name in STORABLE:
        stored = evaluation_transform(card.preprocessing)(Image.open(dataset.dataset.samples[0][0]))
        torch.testing.assert_close(stored, dataset[0][0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("channels", [3, 4])
def test_ready_tensors_of_any_channels_store_no_preprocessing_and_get_no_script(channels, tmp_path):
    data = TensorDataset(torch.randn(20, channels, 16, 16))
    follow(tmp_path, data, model=tiny_vit(in_chans=channels), skip_accuracy_check=True)
    card = json.loads((tmp_path / "run/model.json").read_text())
    assert (card["own_transform"], card["preprocessing"]["mean"]) == (True, [])
    assert not (tmp_path / "run/predict.py").exists()


def test_a_script_that_answers_otherwise_fails_the_run(tmp_path, monkeypatch):
    def upside_down(*settings):
        return serving.script_for(*settings).replace("/ 255 - mean) / std", "/ 255 - mean) / -std")

    monkeypatch.setattr(script_check, "script_for", upside_down)
    with pytest.raises(VitpruneError, match=r"predict\.py would not answer"):
        follow(tmp_path, write_folder(tmp_path / "data"))
    assert not (tmp_path / "run/result.json").exists()


def saved_as(change):
    return lambda image, stem: change(image).save(stem.with_suffix(".png"))


def with_a_wide_stripe(image):
    """A centre crop sees only the stripe, which has the next colour along. A squash sees mostly the image."""
    pixels = np.asarray(image.resize((480, 16))).copy()
    pixels[:, 230:250] = np.roll(pixels[:, 230:250], 1, axis=2)
    return Image.fromarray(pixels)


@pytest.mark.parametrize(
    ("change", "flags", "options"),
    [
        (lambda image: Image.merge("RGB", image.split()[::-1]), "--bgr", {"bgr": True}),
        (with_a_wide_stripe, "--resize squash", {"resize": "squash"}),
    ],
    ids=["bgr", "squash"],
)
def test_a_wrong_guess_stops_the_run_with_the_flags_that_fit(change, flags, options, tmp_path):
    write_folder(tmp_path, save=saved_as(change))
    with pytest.raises(InputError, match=f"100.0% with {flags}\\."):
        dense_accuracy(tmp_path)
    assert dense_accuracy(tmp_path, **options) == ACCURACY


def test_a_checkpoints_own_flags_state_the_preprocessing(tmp_path):
    args = argparse.Namespace(mean=list(MEAN), std=list(STD), crop_pct=0.8, interpolation="", img_size=None)
    torch.save({"state_dict": trained().state_dict(), "args": args}, tmp_path / "a.pt")
    data, path = write_folder(tmp_path / "data"), tmp_path / "a.pt"
    workload = open_evaluator(data, checkpoint=path).workload
    assert workload.card.preprocessing == Preprocessing((3, 16, 16), MEAN, STD, 0.8)
    assert workload.assumed == {"resize", "colours"}
    assert (
        open_evaluator(data, checkpoint=path, mean=[0.1], std=[1]).workload.card.preprocessing.mean
        == (0.1,) * 3
    )


def test_a_processor_that_gives_bgr_is_stored_as_such():
    processor = transformers.MobileViTImageProcessor(
        size={"shortest_edge": 72}, crop_size={"height": 64, "width": 64}
    )
    settings, is_exact = read_processor(processor, (3, 64, 64))
    expected = processor(image := noise((90, 120)), return_tensors="pt").pixel_values[0]
    assert is_exact and settings.bgr
    assert (evaluation_transform(settings, floors_crop=True)(image) - expected).abs().mean() < 1 / 255


@pytest.fixture
def twelve_bits(tmp_path):
    """The first channel of each colour, from 0 to 4095."""
    deepened = saved_as(lambda image: Image.fromarray(16 * np.asarray(image)[..., 0].astype(np.uint16)))
    return write_folder(tmp_path / "data", save=deepened)


def test_deep_values_reach_a_transform_untouched(twelve_bits):
    def transform(image):
        return torch.tensor(np.asarray(image, np.float32)).expand(3, -1, -1)

    images = open_evaluator(twelve_bits, transform=transform).workload.test
    assert images[0][0][0].tolist() == np.asarray(Image.open(images.name(0))).tolist()


def test_twelve_bits_need_their_white_level_and_the_script_keeps_to_it(twelve_bits, tmp_path):
    with pytest.raises(InputError, match=r"values from 576 to 3584.*--white-level 4095"):
        open_evaluator(twelve_bits)
    follow(tmp_path, twelve_bits, white_level=4095, skip_accuracy_check=True)
    script = runpy.run_path(str(tmp_path / "run/predict.py"))
    model = script["open_model"](tmp_path / "run/model.onnx", 1)
    pixels = script["read_batch"](str(twelve_bits / "test" / NAMES[-1] / "0.png"), model, 1)
    assert pixels.mean() == pytest.approx(220 / 127.5 - 1, abs=0.02)


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_an_outage_of_the_hub_is_no_missing_processor(is_in_memory, tmp_path, monkeypatch):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    )
    model.save_pretrained(tmp_path / "cache")
    model.name_or_path = "owner/model"

    def download(_, name, revision):
        if not (tmp_path / "cache" / name).exists():
            raise LocalEntryNotFoundError("The connection timed out.")
        return tmp_path / "cache" / name

    monkeypatch.setattr(repository, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("vitprune.models.transformers_weights.read_pretrained", lambda _: model)
    config = Config("owner/model", data=write_folder(tmp_path / "data"))
    given = Objects(model if is_in_memory else None)
    with pytest.raises(InputError, match="Hub cannot be reached"):
        load(config, given=given)
    assert load(replace(config, mean=MEAN, std=STD), given=given).card.preprocessing.mean == MEAN
    monkeypatch.setattr(repository, "try_to_load_from_cache", lambda *_, **__: repository._CACHED_NO_EXIST)
    assert "normalisation" in load(config, given=given).assumed


def test_a_model_of_8_bits_names_the_range_of_deep_images_that_it_is_given_later(
    twelve_bits, tmp_path, capsys
):
    run = follow(tmp_path, write_folder(tmp_path / "usual")).folder
    Image.fromarray(np.full((16, 16), 200, np.float32)).save(tmp_path / "float.tif")
    for command, expected in (
        (["predict", run, tmp_path / "float.tif"], 2),
        (["predict", run, twelve_bits / "test" / NAMES[0] / "0.png"], 0),
        (["eval", run, "--data", twelve_bits], 2),
    ):
        status, text = printed(capsys, *command)
        assert status == expected and "values from" in text
