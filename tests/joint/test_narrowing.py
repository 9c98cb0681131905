"""Width pruning and its repair, against algebra."""

import pytest
import timm
import torch
from torch import nn

from tests.helpers import random_images, randomise, tiny_vit
from tests.joint.models import open_lab, rows_for, tiny_mlp, tiny_resnet
from vitprune import Plan
from vitprune.pruning.width.groups import find_groups
from vitprune.pruning.width.layers import mark_layers, trace_calls, watching
from vitprune.pruning.width.narrow import kept_channels, narrowed


def groups_of(model, example):
    mark_layers(model)
    return find_groups(model, example, list(trace_calls(model, example)))


def mobile():
    return randomise(timm.create_model("test_efficientnet", num_classes=3))


@pytest.mark.parametrize("make", [tiny_resnet, mobile, tiny_vit])
@torch.no_grad()
def test_a_narrowed_model_equals_the_dense_one_that_reads_zeros_from_those_channels(make):
    model, images = make(), random_images(3)
    # A LayerNorm mixes the embedding's channels, so zeros cannot stand for their removal.
    groups = [group for group in groups_of(model, images) if group.kind != "embedding"]
    cuts = [(group.members, torch.arange(0, group.units, 2)) for group in groups]
    masks = {name: mask for (name, side), mask in kept_channels(cuts).items() if side == "in"}
    layers = {name: model.get_submodule(name) for name in masks}

    def zeroed(name, inputs):
        return inputs * (masks[name] if isinstance(layers[name], nn.Linear) else masks[name][:, None, None])

    with watching(layers, zeroed):
        expected = model(images)
    assert len(groups) >= 6 and not torch.allclose(expected, model(images), atol=1e-2)
    torch.testing.assert_close(narrowed(model, cuts)(images), expected, atol=1e-4, rtol=1e-4)


def test_a_vit_has_its_embedding_heads_and_ffns_as_groups():
    groups = groups_of(tiny_vit(depth=2), random_images(2))
    assert [(group.kind, group.units) for group in groups] == [
        ("embedding", 24),
        *[("heads", 2), ("ffn", 96)] * 2,
    ]
    assert all(count % 16 == 0 for count in groups[-1].unit_counts)


@torch.no_grad()
def test_repair_restores_a_model_whose_removed_channels_repeat_the_kept_ones():
    model = tiny_mlp()
    # Through a ReLU, a weaker copy stays a multiple of its original.
    for tensor in (model[3].weight, model[3].bias):
        tensor[32:] = 0.01 * tensor[:32]
    model[5].weight[:, 32:] = 10 * model[5].weight[:, :32]
    data = rows_for(model, 3_000)
    cutter, plan = open_lab(model, data).cutter, Plan(widths={"3": 32}, importance="l1")
    values = data.tensors[0]
    cut, repaired = ((cutter.build(plan, count)(values) - model(values)).std() for count in (0, 1_000))
    assert repaired < 0.1 * cut


@torch.no_grad()
def test_activation_importance_drops_the_large_filters_that_nothing_reads_and_l1_keeps_them():
    model = tiny_mlp()
    model[3].weight[32:] *= 10
    model[3].bias += 5
    model[5].weight[:, 32:] = 0
    cutter = open_lab(model, rows_for(model)).cutter
    for importance, expected in (("activation", range(32)), ("l1", range(32, 64))):
        [(_, kept)] = cutter.cuts(Plan(widths={"3": 32}, importance=importance))
        assert set(kept.tolist()) == set(expected)
