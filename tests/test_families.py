"""One contract for every family of models."""

import copy

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from torch import nn
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import FAMILIES, random_images, tiny_model
from tests.joint_models import open_evaluator
from vitprune import InputError, Plan
from vitprune.compression.profiling import timed_sites
from vitprune.core.config import Config
from vitprune.data.datasets import read_dataset
from vitprune.predictor.probes import random_site_plans
from vitprune.predictor.problem import Problem
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import plain_linears
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.sizes import count_parameters

BRIEF = {
    "algo": "greedy",
    "compare": "map",
    "evaluations": 1,
    "epochs": 1,
    "num_threads": 1,
    "skip_accuracy_check": True,
}
every_family = pytest.mark.parametrize("family", FAMILIES)


def images_for(model, count, seed=0):
    return random_images(count, model.patch_embed.img_size[0], seed)


def silenced(dense, plan):
    """The stock timm model, made to compute the plan by changing its layers alone."""
    model = copy.deepcopy(dense)
    for index, block in enumerate(adapt(model).blocks):
        if index in plan.attention:
            is_post_norm = type(block).__name__ in ("ResPostBlock", "SwinTransformerV2Block")
            for parameter in (block.norm1 if is_post_norm else block.attn.proj).parameters():
                parameter.zero_()
        if index in plan.gelu:
            block.mlp.act = nn.Identity()
    return model


@every_family
@pytest.mark.parametrize("drop_dead_tokens", [False, True])
@torch.no_grad()
def test_cut_model_equals_the_stock_model_with_those_layers_silenced(family, drop_dead_tokens):
    dense = tiny_model(family)
    pruner, images = Pruner(dense, drop_dead_tokens), images_for(dense, 3)
    last, can_fuse = len(pruner.blocks) - 1, plain_linears(pruner.blocks[0].mlp)
    for plan in (Plan(), Plan((0,), (last,) if can_fuse else ()), Plan((last,), (0,) if can_fuse else ())):
        pruned, expected = pruner.prune(plan, pruner.identity_replacements()), silenced(dense, plan)(images)
        torch.testing.assert_close(pruned(images), expected, atol=1e-4, rtol=1e-4)
        # The search runs the blocks one by one, outside the model.
        family_of = adapt(pruned)
        by_blocks = family_of.outputs(nn.Sequential(*family_of.blocks)(family_of.embed(images)))
        torch.testing.assert_close(by_blocks, expected, atol=1e-4, rtol=1e-4)


@every_family
@pytest.mark.slow
def test_whole_run_delivers_files_that_agree_with_each_other_and_with_the_result(family, tmp_path):
    dense = tiny_model(family)
    images = images_for(dense, 60)
    result = vitprune.compress(dense, TensorDataset(images), budget=2, out=tmp_path, **BRIEF)
    model = vitprune.load(tmp_path)
    assert result.target_met
    assert result.pruned.params == count_parameters(model) < count_parameters(dense)
    test_images = torch.stack([each.read() for each in read_dataset(TensorDataset(images)).test])
    with torch.no_grad():
        logits, dense_logits = model(test_images), dense(test_images)
    assert 100 * (logits.argmax(1) == dense_logits.argmax(1)).double().mean().item() == pytest.approx(
        result.pruned.accuracy
    )
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["logits"], {"images": test_images.numpy()}
    )
    torch.testing.assert_close(torch.tensor(exported[0]), logits, atol=1e-3, rtol=1e-3)


@every_family
@torch.no_grad()
def test_repair_lies_nearer_the_dense_model_than_a_cut_that_leaves_nothing(family):
    dense, plan = tiny_model(family), Plan((0,))
    unseen = images_for(dense, 100, seed=1)
    cut, repaired = (
        (vitprune.apply(dense, plan, images)(unseen) - dense(unseen)).square().mean()
        for images in (None, images_for(dense, 300))
    )
    assert repaired < cut


@every_family
@torch.no_grad()
def test_unfused_model_equals_the_fused_one_before_and_after_training(family):
    dense, plan = tiny_model(family), Plan((1,), (0,))
    calibration, unseen = images_for(dense, 50), images_for(dense, 4, seed=1)
    fused, unfused = (vitprune.apply(dense, plan, calibration, fuse=each) for each in (True, False))
    torch.testing.assert_close(unfused(unseen), fused(unseen), atol=1e-3, rtol=1e-3)
    is_gated = not plain_linears(adapt(dense).blocks[0].mlp)
    assert (count_parameters(unfused) == count_parameters(fused)) == is_gated
    for parameter in unfused.parameters():
        parameter.mul_(1.05)
    joined = vitprune.fuse(unfused)
    torch.testing.assert_close(joined(unseen), unfused(unseen), atol=1e-3, rtol=1e-3)
    assert count_parameters(joined) == count_parameters(fused)


@torch.no_grad()
def test_swin_keeps_its_logits_on_a_grid_that_windows_and_stages_do_not_divide():
    dense = tiny_model("swin", img_size=(44, 28))
    images = torch.randn(2, 3, 44, 28)
    torch.testing.assert_close(Pruner(dense).prune(Plan())(images), dense(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["swin", "beit", "dinov2-registers-swiglu"])
def test_a_profile_predicts_the_computed_latency_and_the_true_size_of_any_plan(family):
    dense = tiny_model(family, **({} if family == "swin" else {"depth": 3}))
    data = TensorDataset(random_images(40, 32 if family == "swin" else 16))
    evaluator = open_evaluator(dense, data, env="ViTPrune-v0", runtime="fake")
    problem = Problem.of(timed_sites(evaluator, Config(), ("depth",)))
    for plan in random_site_plans(problem.profile.depth, 4, np.random.default_rng(1)):
        outcome = problem.outcome(problem.encode(plan))
        assert 1 / outcome.latency_share == pytest.approx(evaluator.speedup(plan).measured, rel=0.06)
        assert outcome.params_share * problem.profile.params == pytest.approx(
            evaluator.size(plan)[1], rel=0.02
        )


@pytest.mark.parametrize("family", ["beit", "eva02", "swin"])
def test_tokens_and_resolution_are_refused_where_attention_depends_on_place(family, images, tmp_path):
    with pytest.raises(InputError, match=r"--levers tokens .* leave it out"):
        vitprune.compress(tiny_model(family), images, levers="depth,tokens", out=tmp_path)
    with pytest.raises(InputError, match="lever tokens, so leave it out"):
        vitprune.apply(tiny_model(family), Plan(merge=(2,)))


def test_model_of_no_family_is_told_what_is_taken():
    with pytest.raises(InputError, match=r"Swin families .* not a ResNet"):
        vitprune.apply(timm.create_model("test_resnet"), Plan(gelu=(0,)))
