import json
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer

from tests.helpers import FAMILIES, TINY, TINY_NAME, random_images, randomise, tiny_model, tiny_vit
from vitprune import InputError
from vitprune.inputs import architecture, repository
from vitprune.inputs.images import Example, ImageSet
from vitprune.inputs.models import ModelRequest, adopt, load_model, resized
from vitprune.pruning.families import adapt

SIZES = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}


def load(name, checkpoint=None, **arguments):
    return load_model(ModelRequest(str(name), checkpoint, arguments), adapt, lambda text: None)


def saved(model, folder):
    randomise(model).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "settings", [{}, {"qkv_bias": False, "hidden_act": "gelu_new", "layer_norm_eps": 0.1}], ids=str
)
def test_hugging_face_vit_gives_the_logits_of_transformers(tmp_path, settings):
    config = transformers.ViTConfig(
        **SIZES, **settings, intermediate_size=50, id2label={0: "owl", 1: "ant", 2: "cod"}
    )
    original, images = saved(transformers.ViTForImageClassification(config), tmp_path), random_images(2, 32)
    source = load(tmp_path)
    torch.testing.assert_close(source.module(images), original(images).logits, atol=1e-5, rtol=0)
    assert source.label_names == ("owl", "ant", "cod")


def test_hugging_face_vit_backbone_gives_the_tokens_of_transformers(tmp_path):
    original = saved(transformers.ViTModel(transformers.ViTConfig(**SIZES, intermediate_size=48)), tmp_path)
    images = random_images(2, 32)
    expected = original(images).last_hidden_state
    torch.testing.assert_close(load(tmp_path).module.forward_features(images), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("swiglu", [False, True])
def test_hugging_face_dinov2_gives_the_features_of_transformers_from_an_image_file(tmp_path, swiglu):
    original = saved(
        transformers.Dinov2Model(transformers.Dinov2Config(**SIZES, use_swiglu_ffn=swiglu)), tmp_path
    )
    processor = transformers.BitImageProcessorPil(
        size={"shortest_edge": 24}, crop_size={"height": 20, "width": 20}
    )
    processor.save_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 60, 3), dtype=np.uint8))
    source = load(tmp_path)
    ours = source.module(ImageSet([Example(lambda: image)], source.preprocessing, ()).batch(1))
    torch.testing.assert_close(
        ours, original(**processor(image, return_tensors="pt")).pooler_output, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["hf-hub:owner/vit", "owner/vit"])
def test_hub_id_is_read_from_its_downloaded_files(tmp_path, monkeypatch, name):
    original = saved(
        transformers.ViTModel(transformers.ViTConfig(**SIZES, intermediate_size=48)), tmp_path / "owner/vit"
    )
    (tmp_path / "owner/vit/preprocessor_config.json").write_text(
        '{"size": 32, "image_mean": [0.1, 0.2, 0.3]}'
    )
    monkeypatch.setattr(repository, "hf_hub_download", lambda repo, file, revision: tmp_path / repo / file)
    source = load(name)
    assert torch.equal(source.module.cls_token, original.embeddings.cls_token)
    assert source.preprocessing.mean == (0.1, 0.2, 0.3)


def test_timm_folder_gives_its_weights_and_not_random_ones(tmp_path):
    original, images = tiny_vit(), random_images(2)
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": TINY_NAME, "num_classes": 5, "model_args": TINY, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = load(tmp_path)
    assert torch.equal(source.module(images), original(images))
    assert source.preprocessing.input_size == (3, 16, 16)


@pytest.mark.parametrize("kind", ["DeiTForImageClassification", "DeiTForImageClassificationWithTeacher"])
def test_hugging_face_deit_gives_the_logits_of_transformers(tmp_path, kind):
    config = transformers.DeiTConfig(**SIZES, intermediate_size=48, num_labels=3)
    original, images = saved(getattr(transformers, kind)(config), tmp_path), random_images(2, 32)
    torch.testing.assert_close(load(tmp_path).module(images), original(images).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("side", [32, 20])
def test_hugging_face_dinov2_with_registers_gives_the_tokens_of_transformers(tmp_path, side):
    config = transformers.Dinov2WithRegistersConfig(**SIZES, num_register_tokens=3)
    original, images = saved(transformers.Dinov2WithRegistersModel(config), tmp_path), random_images(2, side)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": side}))
    expected = original(images).last_hidden_state
    torch.testing.assert_close(load(tmp_path).module.forward_features(images), expected, atol=1e-4, rtol=0)


def test_torchvision_vit_gives_its_own_logits_from_a_file_and_from_memory(tmp_path):
    original = randomise(torchvision.models.VisionTransformer(16, 4, 2, 2, 24, 50, num_classes=3))
    torch.save(original.state_dict(), tmp_path / "a.pth")
    images = random_images(2)
    for source in (load("vit_b_16", tmp_path / "a.pth", num_heads=2), adopt(original, adapt)):
        torch.testing.assert_close(source.module(images), original(images), atol=1e-5, rtol=0)
        assert source.preprocessing.mean == (0.485, 0.456, 0.406)


@pytest.mark.parametrize(("family", "given_size"), [("vit", None), ("beit", None), ("swin", 32)])
def test_checkpoint_sets_the_class_count_and_the_image_size(tmp_path, family, given_size):
    name, arguments = FAMILIES[family]
    original = tiny_model(family)
    save_file(original.state_dict(), tmp_path / "a.safetensors")
    sizes = {key: value for key, value in arguments.items() if key not in ("img_size", "num_classes")}
    source = load_model(ModelRequest(name, tmp_path / "a.safetensors", sizes, given_size), adapt, print)
    images = random_images(2, arguments["img_size"])
    assert torch.equal(source.module(images), original(images))


@pytest.mark.parametrize(
    ("arguments", "cause"), [({"depth": 10**9}, "1 to 128"), ({"embed_dim": 3 * 2**20}, "parameters")]
)
def test_model_past_the_limits_is_refused_before_it_is_built(arguments, cause):
    with pytest.raises(InputError, match=cause):
        load(TINY_NAME, **arguments)


def test_checkpoint_that_only_partly_fits_is_refused(tmp_path):
    save_file(tiny_vit(depth=3).state_dict(), tmp_path / "short.safetensors")
    with pytest.raises(InputError, match=r"short\.safetensors.*12 missing, such as blocks\.3"):
        load(TINY_NAME, tmp_path / "short.safetensors", **TINY)


def test_pickled_model_is_refused_with_the_way_to_convert_it(tmp_path):
    torch.save(tiny_vit(), tmp_path / "whole.pt")
    with pytest.raises(InputError, match=r"torch\.save\(torch\.load\(.*whole\.pt"):
        load(TINY_NAME, tmp_path / "whole.pt", **TINY)


def test_image_size_that_splits_a_patch_is_refused(tmp_path):
    save_file(tiny_vit().state_dict(), tmp_path / "a.safetensors")
    source = load(TINY_NAME, tmp_path / "a.safetensors", **TINY)
    assert resized(source, 24).module(random_images(1, 24)).shape == (1, 5)
    with pytest.raises(InputError, match="such as 20"):
        resized(source, 22)


@pytest.mark.parametrize(
    "make",
    [
        partial(tiny_vit, "deit_tiny_distilled_patch16_224"),
        partial(tiny_vit, norm_layer=partial(torch.nn.LayerNorm, eps=0.1)),
        lambda: randomise(
            VisionTransformer(**TINY, init_values=0.1, reg_tokens=1, global_pool="avg", mlp_ratio=2.3)
        ),
    ],
)
def test_description_rebuilds_the_model(make):
    original, images = make(), random_images(2)
    rebuilt = architecture.build(architecture.describe(original))
    rebuilt.load_state_dict(original.state_dict())
    assert torch.equal(rebuilt(images), original(images))


def test_model_that_could_not_be_reloaded_is_refused():
    model = timm.create_model(TINY_NAME, **TINY)
    randomise(model).blocks[0].mlp.act = torch.nn.Tanh()
    with pytest.raises(InputError, match="cannot rebuild"):
        architecture.describe(model)
