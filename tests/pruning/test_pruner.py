import copy

import numpy as np
import pytest
import timm
import torch
from timm.models.vision_transformer import ResPostBlock
from torch import nn

import vitprune
from tests.helpers import random_images, tiny_vit
from vitprune import InputError, Plan
from vitprune.predictor.probes import random_site_plans
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import count_macs, count_parameters, serialised

VARIANTS = {
    "plain": {},
    "layer scale": {"init_values": 0.1},
    "no biases": {"qkv_bias": False, "proj_bias": False},
    "registers": {"reg_tokens": 2, "no_embed_class": True},
    "normed queries and keys": {"qk_norm": True},
    "normed attention output": {"scale_attn_norm": True},
    "mean pool": {"global_pool": "avg", "class_token": False},
    "attention pool": {"global_pool": "map"},
    "post-norm": {"block_fn": ResPostBlock},
    "distilled": {"name": "deit_tiny_distilled_patch16_224"},
}
PLANS = [
    *random_site_plans(4, 8, np.random.default_rng(0)),
    Plan((1, 2, 3), (0, 1, 2, 3)),
    Plan((0, 1, 2, 3)),
]


def unfused(dense, plan):
    """The plan on timm's own blocks: two linear layers with nothing between, and attention times zero."""
    model = copy.deepcopy(dense)
    for index in plan.gelu:
        model.blocks[index].mlp.act = nn.Identity()
    for index in plan.attention:
        model.blocks[index].drop_path1.register_forward_hook(lambda module, inputs, output: 0 * output)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_fused_model_equals_its_unfused_form(variant):
    dense, images = tiny_vit(**VARIANTS[variant]), random_images(3)
    for plan in PLANS:
        fused = vitprune.apply(dense, plan)
        torch.testing.assert_close(fused(images), unfused(dense, plan)(images), atol=1e-5, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_dropping_dead_tokens_leaves_the_logits_as_they_are(variant):
    dense, images = tiny_vit(**VARIANTS[variant]), random_images(3)
    pruner = Pruner(dense, drop_dead_tokens=True)
    for plan in [Plan(), *PLANS]:
        pruned = pruner.prune(plan, pruner.identity_replacements())
        torch.testing.assert_close(pruned(images), unfused(dense, plan)(images), atol=1e-5, rtol=0)


def test_dead_tokens_are_really_gone():
    pruner = Pruner(tiny_vit(), drop_dead_tokens=True)
    model = pruner.prune(Plan(attention=(3,)))
    tokens = model.forward_intermediates(random_images(2), output_fmt="NLC", intermediates_only=True)
    assert [each.shape[1] for each in tokens] == [16, 16, 0, 0]


def test_empty_plan_changes_nothing():
    dense, images = tiny_vit(init_values=0.1), random_images(40)
    for same in (vitprune.apply(dense, Plan()), vitprune.apply(dense, Plan(), images)):
        assert serialised(same) == serialised(dense)
        assert torch.equal(same(images), dense(images))


def test_dense_model_is_left_as_it_was():
    dense = tiny_vit(init_values=0.1).train()
    before = serialised(dense)
    vitprune.apply(dense, Plan((1,), (0, 2)), random_images(20))
    assert (serialised(dense), dense.training) == (before, True)


def test_kept_layers_use_fused_attention():
    pruned = vitprune.apply(tiny_vit(), Plan(attention=(1,)))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pruned(random_images(1))
    assert [event.name for event in profile.events()].count("aten::scaled_dot_product_attention") == 3


def test_parameters_shrink_by_what_was_removed():
    dense, width, hidden = tiny_vit(), 24, 96
    attention = 2 * width + 4 * (width * width + width) - width
    gelu = (2 * width * hidden + hidden + width) - (width * width + width)
    pruned = vitprune.apply(dense, Plan((1,), (0, 3)))
    assert count_parameters(dense) - count_parameters(pruned) == attention + 2 * gelu


def test_macs_of_the_published_deit_b_plan_equal_a_count_by_hand():
    dense = timm.create_model("deit_base_patch16_224", weight_init="skip").eval()
    pruned = vitprune.apply(dense, Plan(attention=(0, 3, 7, 8, 11), gelu=(2, 7, 8, 10, 11)))
    gmacs = [count_macs(model, (3, 224, 224)) / 1e9 for model in (dense, pruned)]
    linear = 197 * 768**2 / 1e9
    attention, gelu = 4 * linear + 2 * 197**2 * 768 / 1e9, 7 * linear
    assert gmacs[0] == pytest.approx(17.6, abs=0.05)
    assert gmacs[0] - gmacs[1] == pytest.approx(5 * attention + 5 * gelu)


@pytest.mark.parametrize("arguments", [{"mlp_layer": timm.layers.SwiGLUPacked}, {"scale_mlp_norm": True}])
def test_ffn_that_cannot_fuse_needs_images(arguments):
    dense = tiny_vit(**arguments)
    with pytest.raises(InputError, match=r"Block 1.*images"):
        vitprune.apply(dense, Plan(gelu=(1,)))
    assert isinstance(vitprune.apply(dense, Plan(gelu=(1,)), random_images(20)).blocks[1].mlp, nn.Linear)


@pytest.mark.parametrize(
    ("make", "plan", "cause"),
    [
        (tiny_vit, Plan(gelu=(4,)), "blocks are 0 to 3"),
        (lambda: timm.create_model("resnet10t"), Plan((0,)), "not a ResNet"),
        (lambda: tiny_vit("vit_base_patch16_xp_224"), Plan((0,)), "ParallelScalingBlock"),
        (lambda: vitprune.apply(tiny_vit(), Plan((0,))), Plan(), "already pruned"),
    ],
)
def test_what_cannot_be_cut_is_refused(make, plan, cause):
    with pytest.raises(InputError, match=cause):
        vitprune.apply(make(), plan)
