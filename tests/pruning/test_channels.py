"""Width pruning and its repair, against algebra."""

import pytest
import timm
import torch
from torch import nn

from tests.helpers import random_images, randomise, tiny_vit
from tests.joint_models import open_evaluator, rows_for, tiny_mlp, tiny_resnet
from vitprune import Plan
from vitprune.pruning.layers import hooked
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.width.channels import kept_channels, shaped_like, without_channels
from vitprune.pruning.width.selection import ChannelSelector


def groups_of(model, example):
    return list(ChannelSelector(Pruner(model), lambda: example).groups.values())


def mobile():
    return randomise(timm.create_model("test_efficientnet", num_classes=3))


@pytest.mark.parametrize("make", [tiny_resnet, mobile, tiny_vit])
@torch.no_grad()
def test_a_pruned_model_equals_the_dense_one_that_reads_zeros_from_those_channels(make):
    model, images = make(), random_images(3)
    # A LayerNorm mixes the embedding's channels, so zeros cannot stand for their removal.
    groups = [group for group in groups_of(model, images) if group.kind != "embedding"]
    cuts = [(group.members, torch.arange(0, group.units, 2)) for group in groups]
    masks = {name: mask for (name, side), mask in kept_channels(cuts).items() if side == "in"}
    layers = {name: model.get_submodule(name) for name in masks}

    def zeroed(name, inputs):
        return inputs * (masks[name] if isinstance(layers[name], nn.Linear) else masks[name][:, None, None])

    with hooked(layers, zeroed):
        expected = model(images)
    assert len(groups) >= 6 and not torch.allclose(expected, model(images), atol=1e-2)
    torch.testing.assert_close(
        without_channels(model, kept_channels(cuts))(images), expected, atol=1e-4, rtol=1e-4
    )


@torch.no_grad()
def test_group_norm_loses_equally_many_channels_in_each_group_and_prelu_follows():
    model = randomise(
        nn.Sequential(nn.Conv2d(3, 16, 1), nn.GroupNorm(4, 16), nn.PReLU(16), nn.Conv2d(16, 2, 1))
    )
    # Each norm group holds two copies of its channels, so that its statistics survive the loss of one.
    for tensor in (model[0].weight, model[0].bias):
        tensor.view(4, 2, 2, -1)[:, 1] = tensor.view(4, 2, 2, -1)[:, 0]
    model[3].weight.view(2, 4, 2, 2)[:, :, 1] = 0
    [group] = groups_of(model, images := random_images(3))
    pruned = without_channels(model, kept_channels([(group.members, torch.arange(2))]))
    assert (group.units, pruned[1].num_channels, pruned[2].num_parameters) == (4, 8, 8)
    torch.testing.assert_close(pruned(images), model(images))
    assert str(shaped_like(model, pruned.state_dict())) == str(pruned)


@torch.no_grad()
def test_layer_norm_keeps_the_order_of_a_few_kept_channels():
    model = randomise(nn.Sequential(nn.Linear(4, 200), nn.LayerNorm(200), nn.Linear(200, 2)))
    [group], units = groups_of(model, torch.ones(2, 4)), torch.tensor([7, 66, 193])
    pruned = without_channels(model, kept_channels([(group.members, units)]))
    assert torch.equal(pruned[1].weight, model[1].weight[units])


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
    evaluator, plan = open_evaluator(model, data), Plan(widths={"3": 32}, importance="l1")
    values = data.tensors[0]
    cut, repaired = (
        (evaluator.build(plan, repair)(values) - model(values)).std() for repair in (None, "full")
    )
    assert repaired < 0.1 * cut


@torch.no_grad()
def test_activation_importance_drops_the_large_filters_that_nothing_reads_and_l1_keeps_them():
    model = tiny_mlp()
    model[3].weight[32:] *= 10
    model[3].bias += 5
    model[5].weight[:, 32:] = 0
    channels = open_evaluator(model, rows_for(model)).channels
    for importance, expected in (("activation", range(32)), ("l1", range(32, 64))):
        kept = channels.kept(Plan(widths={"3": 32}, importance=importance))["3", "out"]
        assert kept.nonzero()[:, 0].tolist() == list(expected)
