import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.helpers import random_images, tiny_vit
from vitprune import Plan
from vitprune.pruning import criteria
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.families import adapt
from vitprune.pruning.inherit import cut_further

IMAGES = random_images(8)


def test_gradient_at_an_attention_mask_is_the_finite_difference_of_scaling_its_branch():
    answers, surgeon = torch.arange(8) % 5, Surgeon(tiny_vit().double().requires_grad_(False))

    @torch.no_grad()
    def loss(scale):
        model = tiny_vit().double()
        for parameter in model.blocks[1].attn.proj.parameters():
            parameter *= scale
        return float(functional.cross_entropy(model(IMAGES.double()), answers))

    tokens = adapt(surgeon.dense).embed(IMAGES.double())
    sizes = criteria.gradients(surgeon, surgeon.identity_stand_ins(), tokens, answers)
    assert sizes[2] == pytest.approx(abs(loss(1.001) - loss(0.999)) / 0.002, rel=1e-3)


@torch.no_grad()
def test_a_faint_branch_has_the_least_magnitude_and_its_entropy_falls_by_the_logarithm():
    faint = tiny_vit()
    faint.blocks[3].mlp.fc2.weight *= 0.01
    before, after = (
        criteria.entropies(Surgeon(each), adapt(each).embed(IMAGES)) for each in (tiny_vit(), faint)
    )
    assert after - before == pytest.approx([0] * 7 + [np.log(0.01)], abs=1e-3)
    assert criteria.magnitudes(Surgeon(faint)).argmin() == 7


@torch.no_grad()
def test_cutting_step_by_step_fuses_the_inherited_weights():
    surgeon, trained = Surgeon(tiny_vit()), tiny_vit()
    model, stand_ins = surgeon.blank(Plan()), surgeon.blank_stand_ins()
    cut_further(model, Plan((1,), (0,)), stand_ins)
    for each in (model, trained):
        each.blocks[2].mlp.fc1.weight *= 2
    plan = Plan((1, 2), (0, 2))
    cut_further(model, plan, stand_ins)
    expected = Surgeon(trained).cut(plan, Surgeon(trained).identity_stand_ins())
    torch.testing.assert_close(model(IMAGES), expected(IMAGES))
