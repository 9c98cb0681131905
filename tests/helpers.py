"""Small models, images and profiles that tests build on."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from vitprune import Plan
from vitprune.core.deployment import Deployment
from vitprune.core.layout import BlockShape, GroupFacts, KernelCost, LayerFacts, Layout
from vitprune.core.profile import Profile, Sample
from vitprune.predictor.probes import site_groups

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"

SITE_SEARCHERS = ("ppo", "dqn", "tpe", "map", "greedy", "evo", "cem", "random", "exact")

TINY_NAME = "vit_tiny_patch16_224"
TINY = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 4, "num_heads": 2, "num_classes": 5}
FLAT = TINY | {"depth": 2}
# The grids have 8, 4 and 2 tokens a side, so the first stage shifts its windows.
STAGED = {
    "img_size": 32,
    "embed_dim": 8,
    "depths": (2, 1, 1),
    "num_heads": (1, 2, 2),
    "window_size": 4,
    "num_classes": 5,
}
FAMILIES = {
    "vit": (TINY_NAME, FLAT),
    "deit": ("deit_tiny_distilled_patch16_224", FLAT),
    "dinov2": ("vit_small_patch14_dinov2", FLAT),
    "dinov2-registers-swiglu": ("vit_giant_patch14_reg4_dinov2", FLAT | {"mlp_ratio": 4}),
    "clip": ("vit_base_patch16_clip_quickgelu_224", FLAT),
    "siglip": ("vit_base_patch16_siglip_224", FLAT),
    "post-norm": ("vit_base_patch16_rpn_224", FLAT),
    "beit": ("beit_base_patch16_224", FLAT | {"use_shared_rel_pos_bias": True}),
    "eva02": ("eva02_base_patch14_224", FLAT),
    "dinov3": ("vit_small_patch16_dinov3", FLAT | {"global_pool": "token"}),
    "swin": ("swin_tiny_patch4_window7_224", STAGED),
    "swin-v2": ("swinv2_tiny_window8_256", STAGED),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def shared_file(name):
    path = SHARED_DATA / name
    if not path.exists():
        pytest.skip(f"{name} is reference data that is not part of the project")
    return path


@torch.no_grad()
def randomise(model, seed=0):
    """Fresh models have zero biases and unit norms, which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim <= 1:
            parameter.copy_(0.2 * noise + (0 if name.endswith("bias") else 0.8))
        else:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
    model.eval()
    return model


def tiny_vit(name=TINY_NAME, seed=0, **arguments):
    return randomise(timm.create_model(name, **TINY | arguments), seed)


def tiny_model(family, **changes):
    name, arguments = FAMILIES[family]
    return randomise(timm.create_model(name, **arguments | changes))


def random_images(count, side=16, seed=0):
    return torch.randn(count, 3, side, side, generator=torch.Generator().manual_seed(seed))


def write_images(folder, count, colour=(128, 128, 128), suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(sum(colour))
    for index in range(count):
        pixels = np.clip(rng.normal(colour, 30, (12, 12, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}{suffix}")


def all_masks(depth):
    return np.array(list(product((False, True), repeat=2 * depth)))


def made_up_profile(depth, samples, live_tokens=None):
    """The stem takes 1 ms, attention 2 ms, an FFN 4 ms and a fused one 1 ms, on 65 tokens.

    On a class token, an FFN takes a tenth of that, and attention a fifth. Removed, an attention layer saves
    0.1 MB and a GELU 0.2 MB.
    """

    def layer(site, weights, *costs):
        name = "stem" if site is None else f"site {site}"
        timed = tuple(KernelCost("float32", 1, *each) for each in costs)
        return LayerFacts(
            name, False, 8, 40, 65, weights, {}, {} if site is None else {name: 1}, {}, timed, site
        )

    layers = [layer(None, 1, (1, 1))]
    for block in range(depth):
        layers.append(layer(2 * block, 25_000, (1, 2), (1, 1e-11, 1 / 65)))
        layers.append(layer(2 * block + 1, 62_500, (1, 4), (0.2, 1), (1, 0.4, 1 / 65)))
    groups = [
        GroupFacts(each.name, ("heads", "ffn")[each.site % 2], (40,) * 8, (0,) * 9, each.site // 2)
        for each in layers[1:]
    ]
    samples, size = tuple(samples), depth * 400_000
    profile = Profile(
        *("ViTPrune-v0", "made-up", "0", "made-up", "top1", Deployment("cpu", "torch", 1, 1)),
        *(
            next((each.accuracy for each in samples if each.plan == Plan()), 90),
            1 + 6 * depth,
            0,
            size // 4,
            size,
        ),
        *(tuple(groups), tuple(layers)),
        input_shape=(3, 32, 32),
        layout=Layout((BlockShape(65, 8, 40),) * depth, size, live_tokens, patch_size=4, image_size=32),
        samples=samples,
    )
    return replace(profile, groups=site_groups(profile))


def sample_of(plan, squared_error, origin="walk"):
    """The accuracy halves from 90 at a squared error of 100, so each unit first costs about 0.9 points."""
    accuracy = 90 / (1 + squared_error / 100)
    return Sample(plan, accuracy, origin=origin, logit_error=float(squared_error) ** 0.5 * accuracy / 90)


def additive_profile(site_errors, live_tokens=None):
    """Every plan is measured, and has the sum of its sites' squared errors."""
    depth = len(site_errors) // 2
    samples = [
        sample_of(Plan.from_mask(mask), float(mask @ site_errors), "walk" if is_on_walk(mask) else "site")
        for mask in all_masks(depth)
    ]
    return made_up_profile(depth, samples, live_tokens)


def is_on_walk(mask):
    """Only the four corners, through which MAP is exactly the plane of each kind's mean."""
    return all(len(set(kind)) == 1 for kind in (mask[0::2], mask[1::2]))
