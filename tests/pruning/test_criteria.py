import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.helpers import random_images, tiny_vit
from vitprune import Plan
from vitprune.compression.site_samples import remove_further
from vitprune.pruning import criteria
from vitprune.pruning.families import adapt
from vitprune.pruning.pruner import Pruner

IMAGES = random_images(8)


def test_gradient_at_an_attention_mask_is_the_finite_difference_of_scaling_its_branch():
    answers, pruner = torch.arange(8) % 5, Pruner(tiny_vit().double().requires_grad_(False))

    @torch.no_grad()
    def loss(scale):
        model = tiny_vit().double()
        for parameter in model.blocks[1].attn.proj.parameters():
            parameter *= scale
        return float(functional.cross_entropy(model(IMAGES.double()), answers))

    tokens = adapt(pruner.dense).embed(IMAGES.double())
    sizes = criteria.gradients(pruner, pruner.identity_replacements(), tokens, answers)
    assert sizes[2] == pytest.approx(abs(loss(1.001) - loss(0.999)) / 0.002, rel=1e-3)


@torch.no_grad()
def test_a_faint_branch_has_the_least_magnitude_and_its_entropy_falls_by_the_logarithm():
    faint = tiny_vit()
    faint.blocks[3].mlp.fc2.weight *= 0.01
    before, after = (
        criteria.entropies(Pruner(each), adapt(each).embed(IMAGES)) for each in (tiny_vit(), faint)
    )
    assert after - before == pytest.approx([0] * 7 + [np.log(0.01)], abs=1e-3)
    assert criteria.magnitudes(Pruner(faint)).argmin() == 7


@torch.no_grad()
def test_cutting_step_by_step_fuses_the_inherited_weights():
    pruner, trained = Pruner(tiny_vit()), tiny_vit()
    model, replacements = pruner.prune(Plan()), pruner.identity_replacements()
    remove_further(model, Plan((1,), (0,)), replacements)
    for each in (model, trained):
        each.blocks[2].mlp.fc1.weight *= 2
    plan = Plan((1, 2), (0, 2))
    remove_further(model, plan, replacements)
    expected = Pruner(trained).prune(plan, Pruner(trained).identity_replacements())
    torch.testing.assert_close(model(IMAGES), expected(IMAGES))
