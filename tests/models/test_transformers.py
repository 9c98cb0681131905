"""Models and processors of the transformers library, against that library's own results."""

import json

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from PIL import Image

from tests.helpers import random_images
from tests.sources import TRANSFORMERS, of_transformers, transformers_outputs
from vitprune import InputError
from vitprune.data.images import evaluation_transform
from vitprune.models import repository
from vitprune.models.processors import read_processor
from vitprune.models.source_model import ModelRequest
from vitprune.models.sources import load_model

SQUARE = {"height": 32, "width": 32}
PROCESSORS = [
    ("ViTImageProcessor", {"size": 32}),
    ("ViTImageProcessor", {"size": {"height": 24, "width": 40}, "do_rescale": False}),
    ("ViTImageProcessor", {"size": 32, "do_normalize": False, "rescale_factor": 1 / 128}),
    ("DeiTImageProcessor", {"size": 47, "crop_size": 32}),
    ("BitImageProcessor", {"size": {"shortest_edge": 35}, "crop_size": SQUARE}),
    ("CLIPImageProcessor", {"size": 32, "crop_size": 32}),
    ("ConvNextImageProcessor", {"size": 32, "crop_pct": 0.9}),
    ("ConvNextImageProcessor", {"size": 384, "crop_pct": 0.9}),
    ("EfficientNetImageProcessor", {"size": SQUARE, "rescale_offset": True}),
    ("MobileNetV2ImageProcessor", {}),
    ("LevitImageProcessor", {}),
]


def load(name, note=print, **request):
    return load_model(ModelRequest(str(name), **request), lambda _: None, note)


@pytest.mark.parametrize(("kind", "settings"), PROCESSORS)
def test_preprocessing_gives_the_processors_pixels(kind, settings):
    processor = getattr(transformers, f"{kind}Pil")(**settings)
    preprocessing, is_exact = read_processor(processor, (3, 224, 224))
    transform, rng = evaluation_transform(preprocessing, floors_crop=True), np.random.default_rng(0)
    assert is_exact
    for size in ((90, 61), (50, 77), (64, 64), (200, 143)):
        image = Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8))
        expected = processor(image, return_tensors="pt").pixel_values[0].float()
        torch.testing.assert_close(transform(image), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("side", [16, 64])
@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if name != "swin"])
@torch.no_grad()
def test_positions_are_resampled_once_from_the_stored_grid(name, side, tmp_path):
    model, images = of_transformers(name), random_images(2, side)
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 24}'
    )
    options = {} if name.startswith(("dino", "beit")) else {"interpolate_pos_encoding": True}
    expected = transformers_outputs(model, images, **options)
    torch.testing.assert_close(load(tmp_path, image_size=side).module(images), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["vit-backbone", "dinov2-backbone", "dinov3", "siglip-tower"])
@torch.no_grad()
def test_backbone_gives_the_librarys_tokens(name, tmp_path):
    model, images = of_transformers(name), random_images(2, 32)
    model.save_pretrained(tmp_path)
    tokens = load(tmp_path).module.forward_features(images)
    torch.testing.assert_close(tokens, model(images).last_hidden_state, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["hf-hub:owner/vit", "owner/vit"])
def test_hub_id_is_read_offline_from_the_cache_though_it_has_no_processor(name, tmp_path, monkeypatch):
    model, cached = of_transformers("vit"), tmp_path / "models--owner--vit"
    model.save_pretrained(cached / "snapshots" / ("a" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    source = load(name)
    assert torch.equal(source.module.head.weight, model.classifier.weight)
    assert source.label_names == ("blue", "green", "red")
    assert "normalisation" in source.assumed


def test_gated_repository_is_named_as_such(monkeypatch):
    def refuse(*_, **__):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr(repository, "hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"gated.*hf auth login"):
        load("owner/model")


def test_trainers_output_folder_names_its_checkpoints_and_lends_them_its_processor(tmp_path):
    of_transformers("vit").save_pretrained(tmp_path / "checkpoint-5")
    transformers.ViTImageProcessor(size=32, image_mean=[0.1, 0.2, 0.3]).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="checkpoint-5"):
        load(tmp_path)
    source = load(tmp_path / "checkpoint-5")
    assert (source.preprocessing.mean, source.assumed) == ((0.1, 0.2, 0.3), frozenset())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"id2label": {"0": "a", "1": "b"}, "label2id": None}, "of another shape, such as classifier"),
        ({"num_hidden_layers": 3}, "missing"),
        ({"architectures": ["ViTModel"]}, "not in the model, such as classifier"),
        ({"architectures": ["ViTForMaskedImageModeling"]}, "takes image classifiers"),
        ({"model_type": "unheard-of"}, "transformers cannot read"),
    ],
)
def test_folder_whose_weights_and_configuration_disagree_is_refused(changes, cause, tmp_path):
    of_transformers("vit").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(InputError, match=cause):
        load(tmp_path)


def test_weights_file_of_a_saved_model_brings_the_labels_beside_it(tmp_path):
    of_transformers("vit-backbone").save_pretrained(tmp_path / "base")
    of_transformers("vit").save_pretrained(tmp_path / "mine")
    source = load(tmp_path / "base", checkpoint=tmp_path / "mine" / "model.safetensors")
    assert source.label_names == ("blue", "green", "red")
