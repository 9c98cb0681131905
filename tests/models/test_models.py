import json
from functools import partial

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer

from tests.helpers import FAMILIES, TINY, TINY_NAME, random_images, randomise, tiny_model, tiny_vit
from vitprune import InputError
from vitprune.models import architecture
from vitprune.models.source_model import ModelRequest
from vitprune.models.sources import adopt, load_model
from vitprune.models.timm_models import resized
from vitprune.pruning.families import adapt


def load(name, checkpoint=None, **arguments):
    return load_model(ModelRequest(str(name), checkpoint, arguments), adapt, lambda text: None)


def test_timm_folder_gives_its_weights_and_not_random_ones(tmp_path):
    original, images = tiny_vit(), random_images(2)
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    config = {"architecture": TINY_NAME, "num_classes": 5, "model_args": TINY, "pretrained_cfg": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = load(tmp_path)
    assert torch.equal(source.module(images), original(images))
    assert source.preprocessing.input_size == (3, 16, 16)


def test_torchvision_vit_gives_its_own_logits_from_a_file_and_from_memory(tmp_path):
    original = randomise(torchvision.models.VisionTransformer(16, 4, 2, 2, 24, 50, num_classes=3))
    torch.save(original.state_dict(), tmp_path / "a.pth")
    images = random_images(2)
    for source in (
        load("vit_b_16", tmp_path / "a.pth", num_heads=2),
        adopt(original, ModelRequest("vit"), print),
    ):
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


def test_local_folder_wins_over_a_timm_name(tmp_path, monkeypatch):
    original, folder = tiny_vit(), tmp_path / "resnet18"
    folder.mkdir()
    save_file(original.state_dict(), folder / "model.safetensors")
    config = {"architecture": TINY_NAME, "num_classes": 5, "model_args": TINY, "pretrained_cfg": {}}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    assert torch.equal(load("resnet18").module.cls_token, original.cls_token)


def test_grey_model_gets_the_mean_that_timm_trains_it_with():
    model = timm.create_model("resnet10t", in_chans=1)
    loader = timm.data.loader.PrefetchLoader([], **{"channels": 1, "device": torch.device("cpu")})
    preprocessing = adopt(model, ModelRequest("grey"), print).preprocessing
    assert preprocessing.mean == pytest.approx([loader.mean.item() / 255])
    assert preprocessing.std == pytest.approx([loader.std.item() / 255])


def test_checkpoint_of_torchvision_is_found_under_a_name_that_timm_has_too(tmp_path):
    original, images = torchvision.models.efficientnet_b0(num_classes=3).eval(), random_images(2, 32)
    torch.save(original.state_dict(), tmp_path / "a.pth")
    source = load_model(ModelRequest("efficientnet_b0", tmp_path / "a.pth"), lambda _: None, print)
    assert torch.equal(source.module(images), original(images))


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_activation_inside_a_stored_head_is_asked_for(tmp_path, activation):
    original, images, nn = tiny_vit(), random_images(2), torch.nn
    original.head = nn.Sequential(
        nn.Linear(24, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Dropout(), nn.Linear(9, 3)
    )
    save_file(randomise(original).state_dict(), tmp_path / "a.safetensors")
    request = ModelRequest(TINY_NAME, tmp_path / "a.safetensors", TINY, head_activation=activation)
    if activation:
        assert torch.equal(load_model(request, adapt, print).module(images), original(images))
    else:
        with pytest.raises(InputError, match=r"Sequential of 2 linear layers.*--head-activation"):
            load_model(request, adapt, print)
