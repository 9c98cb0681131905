"""Small models, images and profiles that tests build on."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from vitprune import Plan
from vitprune.core.profile import BlockShape, Cost, Deployment, LatencyTable, Layer, Layout, Profile, Sample

ROOT = Path(__file__).parents[1]
SHARED_DATA = ROOT.parent / "shared" / "data"

SITE_SEARCHERS = ("ppo", "dqn", "tpe", "map", "greedy", "evo", "random", "exact")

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
    """Attention costs 2 ms, an FFN 4 ms, a fused FFN 1 ms and the stem 1 ms; on a class token, a tenth."""
    costs = {
        Layer("stem", 17, (8,)): 1.0,
        Layer("attention", 17, (8,)): 2.0,
        Layer("class_attention", 17, (8,)): 0.2,
        Layer("ffn", 17, (8, 32)): 4.0,
        Layer("ffn", 1, (8, 32)): 0.4,
        Layer("linear", 17, (8,)): 1.0,
        Layer("linear", 1, (8,)): 0.1,
    }
    layout = Layout((BlockShape(17, 8, 32, 100_000, 200_000),) * depth, depth * 400_000, live_tokens)
    table = LatencyTable(tuple(Cost(*item) for item in costs.items()))
    deployment = Deployment("cpu", "torch", 1, 1)
    return Profile("made-up", "0", "made-up", "top1", deployment, layout, table, tuple(samples))


def additive_profile(site_points, live_tokens=None):
    """Every plan is measured, and loses the sum of its sites' points from 90."""
    depth = len(site_points) // 2
    samples = [
        Sample(
            Plan.from_mask(mask),
            90 - float(mask @ site_points),
            origin="walk" if is_on_walk(mask) else "site",
        )
        for mask in all_masks(depth)
    ]
    return made_up_profile(depth, samples, live_tokens)


def is_on_walk(mask):
    """Only the four corners, through which MAP is exactly the plane of each kind's mean."""
    return all(len(set(kind)) == 1 for kind in (mask[0::2], mask[1::2]))
