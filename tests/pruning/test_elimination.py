import pytest
import torch
from torch import nn
from torch.nn import functional

from vitprune import Plan
from vitprune.pruning.attention_backward import MAX_UNFUSED_TOKENS, trainable_attention
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.recipes.views import view_of
from vitprune.pruning.width import elimination
from vitprune.pruning.width.elimination import Hessian, eliminate
from vitprune.pruning.width.selection import ChannelSelector


@pytest.mark.parametrize("size", [1, 3])
def test_errors_and_order_are_those_of_greedy_least_squares(size, monkeypatch):
    monkeypatch.setattr(elimination, "DAMPING", 0)
    torch.manual_seed(0)
    unit_of = torch.arange(6 * size) % 6
    inputs = (torch.randn(200, 6 * size) @ torch.randn(6 * size, 6 * size)).double()
    weight, metric = torch.randn(4, 6 * size).double(), torch.randn(4, 4).double()
    totals = eliminate(weight, Hessian(inputs.T @ inputs, metric.T @ metric), unit_of)

    def error(units):
        rows, targets = inputs[:, torch.isin(unit_of, torch.tensor(units))], inputs @ weight.T @ metric.T
        return float((targets - rows @ rows.pinverse() @ targets).square().sum())

    left = list(range(6))
    for unit in totals.argsort().tolist()[:-1]:
        errors = {gone: error([each for each in left if each != gone]) for gone in left}
        assert (unit, totals[unit].item()) == (min(errors, key=errors.get), pytest.approx(errors[unit]))
        left.remove(unit)


@pytest.mark.parametrize(("importance", "twins_kept"), [("activation", 2), ("obs", 1)])
def test_only_elimination_sees_that_one_of_two_equal_neurons_is_spare(importance, twins_kept):
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5)), torch.randn(400, 8)
    with torch.no_grad():
        model[0].weight[1], model[0].bias[1] = model[0].weight[0], model[0].bias[0]
        model[2].weight[:, :2] *= 2
    kept = ChannelSelector(Pruner(model), lambda: rows).kept(Plan(widths={"0": 5}, importance=importance))
    assert kept["0", "out"][:2].sum() == twins_kept


@pytest.mark.parametrize("tokens", [7, MAX_UNFUSED_TOKENS + 1])
@pytest.mark.parametrize("mask", [None, torch.float32, torch.bool])
def test_trainable_attention_has_the_outputs_and_gradients_of_the_fused_one(tokens, mask):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 2, tokens, 4, requires_grad=True)
    bias = mask and (torch.rand(tokens, tokens) + torch.eye(tokens) > 0.5).to(mask)

    def both():
        outputs = functional.scaled_dot_product_attention(*inputs, attn_mask=bias, scale=0.3)
        return outputs, torch.autograd.grad(outputs.square().sum(), inputs)

    with trainable_attention(torch.device("cpu"), True):
        own = both()
    torch.testing.assert_close(own, both(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("index", range(8))
def test_a_view_is_the_image_its_mirror_or_a_crop_of_at_least_half_of_it(index):
    # Its two channels hold each pixel's row and column.
    image = torch.stack(torch.meshgrid(torch.arange(40.0), torch.arange(60.0), indexing="ij"))
    plain, mirrored, cropped = (view_of(image, view, index, (40, 60)) for view in range(3))
    assert torch.equal(plain, image) and torch.equal(mirrored, image.flip(2))
    sides = cropped.amax(dim=(1, 2)) - cropped.amin(dim=(1, 2)) + 1
    assert 0.49 <= sides.prod() / (40 * 60) <= 1.03
    assert torch.equal(cropped, view_of(image, 2, index, (40, 60)))
