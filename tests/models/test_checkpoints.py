"""Checkpoints as training scripts save them."""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.helpers import tiny_model
from tests.models.trained import ACCURACY, Notes, dense_accuracy, trained
from vitprune import InputError
from vitprune.models.checkpoints import load_exactly, read_checkpoint
from vitprune.models.source_model import ModelRequest
from vitprune.models.sources import load_model


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def changed(weights, change):
    return {name: change(tensor) for name, tensor in weights.items()}


def blank(weights):
    return changed(weights, torch.zeros_like)


class AttributeDict(dict):
    pass


FORMS = {
    "bare": lambda weights: weights,
    "state_dict": lambda weights: {"state_dict": weights, "epoch": 3},
    "model": lambda weights: {"model": weights, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
    "model_state_dict": lambda weights: {"model_state_dict": weights, "loss": torch.tensor(0.3)},
    "own key": lambda weights: {"net": weights},
    "ddp": partial(prefixed, "module."),
    "compiled ddp": partial(prefixed, "_orig_mod.module."),
    "compiled blocks": lambda weights: {
        name.replace(".mlp.", ".mlp._orig_mod."): each for name, each in weights.items()
    },
    "lightning": lambda weights: {
        "state_dict": prefixed("net.", weights) | {"criterion.weight": torch.ones(12)},
        "hyper_parameters": AttributeDict(rate=0.1, folder=Path("data"), seen=defaultdict(list, a=[1])),
        "callbacks": {"ModelCheckpoint": {"best": torch.tensor(0.2)}},
    },
    "a loss's weights": lambda weights: (
        prefixed("net.", weights)
        | {"class_weights": torch.ones(12), "center_loss.centers": torch.ones(12, 4)}
    ),
    "namespace": lambda weights: {"model": weights, "args": argparse.Namespace(rate=0.1, out=Path("a"))},
    "numpy": lambda weights: {"model": weights, "best": np.float64(0.9), "history": np.arange(3)},
    "float16": partial(changed, change=torch.Tensor.half),
    "bfloat16": partial(changed, change=torch.Tensor.bfloat16),
    "float8": lambda weights: weights | {"head.weight": weights["head.weight"].to(torch.float8_e4m3fn)},
}
WITH_EMA = {
    "timm": lambda plain, ema: {"state_dict": plain, "state_dict_ema": ema},
    "deit": lambda plain, ema: {"model": plain, "model_ema": ema},
    "torchvision": lambda plain, ema: {
        "model": plain,
        "model_ema": prefixed("module.", ema) | {"n_averaged": torch.tensor(3)},
    },
    "lightning's callback": lambda plain, ema: {"state_dict": ema, "current_model_state": plain},
    "lightning": lambda plain, ema: {"state_dict": prefixed("model.", plain) | prefixed("ema.module.", ema)},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_accuracy_of_the_clean_one(clean, tmp_path, form):
    torch.save(FORMS[form](trained().state_dict()), tmp_path / "a.ckpt")
    assert dense_accuracy(clean, checkpoint=tmp_path / "a.ckpt") == ACCURACY


@pytest.mark.parametrize("name", ["a.safetensors", "a.bin"])
def test_safetensors_file_is_known_by_its_content(clean, tmp_path, name):
    save_file(trained().state_dict(), tmp_path / name)
    assert dense_accuracy(clean, checkpoint=tmp_path / name) == ACCURACY


def test_older_pytorch_format_loads_beside_a_namespace(clean, tmp_path):
    stored = {"model": trained().state_dict(), "args": argparse.Namespace(rate=0.1)}
    torch.save(stored, tmp_path / "a.pth", _use_new_zipfile_serialization=False)
    assert dense_accuracy(clean, checkpoint=tmp_path / "a.pth") == ACCURACY


@pytest.mark.parametrize("form", WITH_EMA)
@pytest.mark.parametrize("use_ema", [False, True])
def test_ema_weights_are_taken_on_request_and_the_run_says_which(clean, tmp_path, form, use_ema):
    weights, notes = trained().state_dict(), Notes()
    torch.save(WITH_EMA[form](*[weights, blank(weights)][:: -1 if use_ema else 1]), tmp_path / "a.pt")
    assert dense_accuracy(clean, notes, checkpoint=tmp_path / "a.pt", use_ema=use_ema) == ACCURACY
    assert f"the {'EMA' if use_ema else 'plain'} weights under" in notes.text


@pytest.mark.parametrize(
    ("form", "options", "cause"),
    [
        (lambda weights: {"student": weights, "teacher": weights}, {}, "under student and teacher"),
        (lambda weights: weights, {"use_ema": True}, "no EMA weights"),
        (lambda weights: prefixed("net.", weights) | {"adapter.weight": torch.ones(1)}, {}, "adapter.weight"),
        (lambda weights: prefixed("net.", weights) | {"head.bias": torch.ones(12)}, {}, "outside net"),
        (lambda weights: prefixed("net.", weights) | {"metric_fc.weight": torch.ones(2, 2)}, {}, "metric_fc"),
        (lambda weights: {"model": trained()}, {}, "whole model"),
    ],
)
def test_unclear_checkpoint_is_refused(clean, tmp_path, form, options, cause):
    torch.save(form(trained().state_dict()), tmp_path / "a.pt")
    with pytest.raises(InputError, match=cause):
        dense_accuracy(clean, checkpoint=tmp_path / "a.pt", **options)


def test_head_under_a_key_of_its_own_is_reported(tmp_path):
    torch.save(
        {"model": trained().state_dict(), "classifier": {"weight": torch.ones(2, 2)}}, tmp_path / "a.pt"
    )
    read_checkpoint(tmp_path / "a.pt", trained().state_dict(), False, (notes := Notes()).note)
    assert "under classifier, which are NOT used" in notes.text


def test_function_that_a_checkpoint_names_is_not_called(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return torch.save, (1, str(tmp_path / "made"))

    torch.save({"model": trained().state_dict(), "extra": MakesAFile()}, tmp_path / "a.pt")
    names = trained().state_dict().keys()
    assert read_checkpoint(tmp_path / "a.pt", names, False, print).weights.keys() == names
    assert not (tmp_path / "made").exists()


def test_tables_that_older_timm_stored_are_passed_over():
    source, blank_model = (
        tiny_model("swin"),
        tiny_model("swin").apply(lambda each: each.requires_grad_(False)),
    )
    blank_model.head.fc.weight.zero_()
    load_exactly(blank_model, source.state_dict() | dict(source.named_buffers()), "old.pth")
    assert torch.equal(blank_model.head.fc.weight, source.head.fc.weight)


# One small model of each family.
TIMM_MODELS = [
    "botnet26t_256",
    "cait_xxs24_224",
    "coat_lite_tiny",
    "coatnet_pico_rw_224",
    "convit_tiny",
    "convmixer_1024_20_ks9_p14",
    "convnext_atto",
    "crossvit_tiny_240",
    "cs3darknet_s",
    "deit_tiny_distilled_patch16_224",
    "densenet121",
    "dla34",
    "dpn68",
    "edgenext_xx_small",
    "efficientformer_l1",
    "efficientformerv2_s0",
    "efficientnet_b0",
    "efficientvit_b0",
    "efficientvit_m0",
    "ese_vovnet19b_dw",
    "eva02_tiny_patch14_224",
    "fasternet_t0",
    "fastvit_t8",
    "focalnet_tiny_srf",
    "gcvit_xxtiny",
    "ghostnet_050",
    "hardcorenas_a",
    "hgnetv2_b0",
    "inception_next_atto",
    "legacy_seresnet18",
    "levit_128s",
    "mambaout_femto",
    "mixer_s32_224",
    "mobilenetv3_small_050",
    "mobilevit_xxs",
    "nextvit_small",
    "nf_regnet_b0",
    "pit_ti_224",
    "poolformer_s12",
    "pvt_v2_b0",
    "regnetx_002",
    "repghostnet_050",
    "repvgg_a0",
    "repvit_m0_9",
    "res2net50_48w_2s",
    "resnest14d",
    "resnet10t",
    "rexnet_100",
    "selecsls42",
    "shvit_s1",
    "skresnet18",
    "starnet_s050",
    "swiftformer_xs",
    "swin_tiny_patch4_window7_224",
    "tiny_vit_5m_224",
    "visformer_tiny",
    "xcit_nano_12_p16_224",
]


@pytest.mark.slow
@torch.no_grad()
def test_a_state_dict_of_each_timm_family_loads_and_gives_its_models_outputs(tmp_path):
    families = set()
    for name in TIMM_MODELS:
        original = timm.create_model(name, num_classes=7).eval()
        torch.save(original.state_dict(), tmp_path / "a.pt")
        source = load_model(ModelRequest(name, tmp_path / "a.pt"), lambda _: None, lambda _: None)
        images = torch.randn(1, *source.preprocessing.input_size)
        assert torch.equal(source.module(images), original(images)), name
        families.add(timm.models.model_entrypoint(name).__module__)
    assert len(families) >= 50
