import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as SklearnRidge
from timm.models.vision_transformer import ResPostBlock
from torch import nn
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import random_images, tiny_vit
from vitprune import Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import SILENT
from vitprune.data.images import resize
from vitprune.pruning.autocast import autocast, bfloat16_holds
from vitprune.pruning.families import adapt
from vitprune.pruning.head import fit_heads
from vitprune.pruning.metrics import Reference
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.recipes import quick
from vitprune.pruning.repair.activations import ActivationCache
from vitprune.pruning.repair.residual import dense_trace, fit_replacements, repair_stream
from vitprune.pruning.repair.ridge import Ridge
from vitprune.pruning.site_scores import learn_site_scores
from vitprune.pruning.sizes import serialised
from vitprune.pruning.student import measure_batch_statistics
from vitprune.pruning.trainer import Checkpoint, Trainer, TrainOptions
from vitprune.pruning.width.selection import ChannelSelector

CPU = torch.device("cpu")
PLAN = Plan(attention=(1,), gelu=(0, 2))
CALIBRATION, HELD_OUT = random_images(256), random_images(128, seed=1)


def unlabelled(images):
    return TensorDataset(images, torch.full((len(images),), -1))


@torch.no_grad()
def error(model, dense):
    return float((model(HELD_OUT) - dense(HELD_OUT)).square().mean())


def test_ridge_agrees_with_scikit_learn():
    inputs, targets = random_images(60)[:, 0] * 3 + 1, random_images(60, seed=1)[:, 0, :, :4]
    ridge = Ridge([0.5])
    for batch in zip(inputs.split(25), targets.split(25), strict=True):
        ridge.add(*batch)
    rows = inputs.flatten(0, 1).numpy()
    expected = SklearnRidge(alpha=0.5 * len(rows) * rows.var(axis=0).mean()).fit(rows, targets.flatten(0, 1))
    weight, bias = ridge.solve()
    np.testing.assert_allclose(weight, expected.coef_, atol=1e-5)
    np.testing.assert_allclose(bias, expected.intercept_, atol=1e-5)


@pytest.mark.parametrize("strengths", [[0.5], [0.5, 0.5]], ids=["one fold", "two folds"])
def test_ridge_on_fewer_rows_than_inputs_agrees_with_scikit_learn(strengths):
    inputs, targets = random_images(20).flatten(1) + 1, random_images(20, seed=1)[:, 0, 0]
    ridge = Ridge(strengths)
    for batch in zip(inputs[:, None].split(7), targets[:, None].split(7), strict=True):
        ridge.add(*batch)
    expected = SklearnRidge(alpha=0.5 * 20 * inputs.numpy().var(axis=0).mean()).fit(inputs, targets)
    weight, bias = ridge.solve()
    np.testing.assert_allclose(weight, expected.coef_, atol=1e-5)
    # It sums the float32 errors of 768 weights.
    np.testing.assert_allclose(bias, expected.intercept_, atol=5e-4)


def test_ridge_in_units_agrees_with_scikit_learns_sample_weights():
    inputs, targets, units = random_images(60)[:, 0] + 1, *random_images(60, seed=1)[:, 0].split([15, 1], 2)
    ridge = Ridge([0.5])
    ridge.add(inputs, targets, units.exp())
    rows, weights = inputs.flatten(0, 1).numpy(), (-2 * units).exp().flatten().numpy()
    alpha = 0.5 * (weights @ (rows - np.average(rows, 0, weights)) ** 2).mean()
    expected = SklearnRidge(alpha).fit(rows, targets.flatten(0, 1), weights)
    for fitted, wanted in zip(ridge.solve(), (expected.coef_, expected.intercept_), strict=True):
        np.testing.assert_allclose(fitted, wanted, atol=1e-4)


@torch.no_grad()
def test_one_very_long_token_does_not_spoil_the_repair_of_the_others():
    def error_of_the_others(length):
        dense = tiny_vit()
        block, others = dense.blocks[0], torch.arange(17) != 5
        # One neuron fires for token 5 alone.
        dense.pos_embed[0, 5, 0], block.norm2.weight[0] = 30, 1
        block.mlp.fc1.weight[0], block.mlp.fc1.bias[0] = 20 * torch.eye(24)[0], -85
        block.mlp.fc2.weight[:, 0] = length
        tokens, repaired = adapt(dense).embed(HELD_OUT), vitprune.apply(dense, Plan(gelu=(0,)), CALIBRATION)
        assert block(tokens)[:, 5].norm(dim=1).median() > length
        return (repaired.blocks[0](tokens) - block(tokens))[:, others].square().median()

    assert error_of_the_others(100) < 2 * error_of_the_others(0)


@pytest.mark.parametrize(("label", "closer_wins"), [(0, False), (-1, True)])
def test_models_rank_by_accuracy_with_labels_and_by_logit_error_without(label, closer_wins):
    reference = Reference(torch.tensor([[0.1, 0.0], [3.0, 0.0]]), torch.tensor([label] * 2))
    close, far = (reference.score(torch.tensor([[logit, 0.0], [3.0, 0.0]])) for logit in (-0.1, 5.0))
    assert (close.rank > far.rank) == closer_wins


def test_rank_keeps_falling_from_a_mild_loss_to_a_constant_model():
    """Each step keeps less of the signal. At the end the noise goes too, so the logit error falls."""
    signal, noise = torch.randn(2, 2000, 20, generator=torch.Generator().manual_seed(0))
    reference = Reference(signal, torch.full((2000,), -1))
    steps = ((1, 0.1), (0.9, 0.5), (0.7, 0.9), (0.4, 1), (0.1, 0.7), (0, 0))
    scores = [reference.score(kept * signal + added * noise) for kept, added in steps]
    errors = [Sample(Plan(), each.accuracy, logit_error=each.logit_error).error for each in scores]
    assert scores[-1].logit_error < scores[-3].logit_error
    assert errors == sorted(errors)
    assert [each.rank for each in scores] == sorted((each.rank for each in scores), reverse=True)


def test_logit_error_overlooks_a_shift_of_all_logits():
    reference = Reference(torch.zeros(2, 2), torch.zeros(2, dtype=torch.long))
    assert reference.score(torch.tensor([[7.0, 7.0], [4.0, -2.0]])).logit_errors.tolist() == [0, 3]


@pytest.mark.parametrize(("is_signal", "weight_norm"), [(True, 4.0), (False, 0.0)])
def test_ridge_trusts_signal_and_shrinks_noise(is_signal, weight_norm):
    inputs, noise = random_images(30)[:, 0, :1], random_images(30, seed=1)[:, 0, :1]
    ridge = Ridge([1e-4, 1e4])
    ridge.add(inputs, inputs if is_signal else noise)
    assert float(ridge.solve()[0].norm()) == pytest.approx(weight_norm, abs=0.05)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"init_values": 0.1},
        {"proj_bias": False},
        {"block_fn": ResPostBlock},
        {"name": "deit_tiny_distilled_patch16_224"},
    ],
    ids=str,
)
def test_repair_removes_most_of_the_error_on_unseen_images(arguments):
    dense = tiny_vit(**arguments)
    left = error(vitprune.apply(dense, PLAN, CALIBRATION), dense) / error(vitprune.apply(dense, PLAN), dense)
    # A post-norm block's FFN cannot be refitted, so it gets its replacements and no more.
    assert left < (0.5 if "block_fn" in arguments else 0.25)


def test_repair_is_exact_where_the_removed_layers_were_linear_and_constant():
    dense = tiny_vit()
    for index in PLAN.gelu:
        dense.blocks[index].mlp.act = nn.Identity()
    nn.init.zeros_(dense.blocks[1].attn.proj.weight)
    assert error(vitprune.apply(dense, PLAN, CALIBRATION), dense) < 1e-6


def test_repair_copes_with_one_image():
    assert vitprune.apply(tiny_vit(), PLAN, CALIBRATION[:1])(HELD_OUT).isfinite().all()


def cached_score(pruner, plan):
    model = pruner.prune(plan, fit_replacements(pruner, adapt(pruner.dense).embed(CALIBRATION)))
    cache = ActivationCache(pruner, lambda size: (unlabelled(CALIBRATION), unlabelled(HELD_OUT)))
    cache.repair(model, plan, {})
    return cache.score(model, plan)


@pytest.mark.parametrize("plan", [PLAN, Plan(attention=(3,)), Plan(gelu=(3,))], ids=str)
@torch.no_grad()
def test_cached_activations_score_what_the_whole_model_does(plan):
    pruner = Pruner(tiny_vit(), drop_dead_tokens=True)
    tokens = adapt(pruner.dense).embed(CALIBRATION)
    replacements = fit_replacements(pruner, tokens)
    whole = pruner.prune(plan, replacements)
    repair_stream(whole, pruner, plan, {}, dense_trace(pruner, tokens), quick=True)
    expected = Reference(pruner.dense(HELD_OUT), torch.full((128,), -1)).score(whole(HELD_OUT))
    score = cached_score(pruner, plan)
    assert (score.accuracy, score.divergence) == pytest.approx(
        (expected.accuracy, expected.divergence), rel=1e-3
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.slow
def test_learned_scores_single_out_the_only_layers_that_do_anything(bfloat16, seed):
    dense = tiny_vit().requires_grad_(False)
    for index, block in enumerate(dense.blocks):
        block.attn.proj.weight *= 4 * (index == 1)
        block.mlp.fc2.weight *= 4 * (index == 0)
    dense.head.bias -= dense(CALIBRATION).mean(dim=0)
    for parameter in dense.head.parameters():
        parameter *= 10
    pruner, tokens = Pruner(dense), adapt(dense).embed(CALIBRATION)
    answers = dense(CALIBRATION).argmax(dim=1)
    with autocast(CPU, bfloat16):
        replacements = fit_replacements(pruner, tokens)
        scores = learn_site_scores(pruner, replacements, tokens, answers, (3, 3), seed, SILENT)
    assert (scores[0::2].argmax(), scores[1::2].argmax()) == (1, 0)


@pytest.mark.parametrize("present", [(0, 1), (0, 1, 2), (0, 2)])
def test_fitted_head_separates_separable_classes(present):
    model = tiny_vit(num_classes=max(present) + 1)
    labels = torch.tensor(present).repeat(30)
    features = 50 + 4 * torch.eye(24)[labels] + 0.3 * random_images(len(labels), side=24)[:, 0, 0]
    fit_heads([model.head], features, labels)
    assert torch.equal(model.head(features).argmax(dim=1), labels)


@pytest.fixture
def finetune(monkeypatch):
    dense = tiny_vit().requires_grad_(False)
    targets = quick.TeacherOutputs(*adapt(dense).features_and_logits(CALIBRATION), None)
    reference = Reference(dense(HELD_OUT), torch.full((128,), -1))
    validate = torch.no_grad()(lambda model: reference.score(model(HELD_OUT)))

    def run(student, options, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(quick, name, value)
        before, recipe = validate(student), quick.QuickRecipe(student, unlabelled(CALIBRATION), targets, 0)
        return (
            before,
            Trainer(student, before, recipe, options, SILENT).train(validate, Checkpoint()),
            validate(student),
        )

    return dense, run


def test_finetuning_brings_the_student_nearer_its_teacher(finetune):
    dense, run = finetune
    before, (best, epochs), after = run(
        vitprune.apply(dense, PLAN), TrainOptions(epochs=4), TRANSFORMER_LEARNING_RATE=0.02
    )
    assert after.divergence < 0.5 * before.divergence
    assert (best.rank, epochs) == (after.rank, 4)


@pytest.mark.parametrize(
    ("options", "constants"),
    [
        (TrainOptions(epochs=1), {"TRANSFORMER_LEARNING_RATE": 30}),
        (TrainOptions(epochs=1), {"FEATURE_WEIGHT": float("nan")}),
    ],
    ids=["ruinous rate", "NaN loss"],
)
def test_finetuning_never_makes_things_worse(finetune, options, constants):
    dense, run = finetune
    student = vitprune.apply(dense, Plan(gelu=(3,)), CALIBRATION)
    weights = serialised(student)
    run(student, options, **constants)
    assert serialised(student) == weights


def test_ridge_is_the_same_over_many_bands_and_under_autocast():
    inputs = torch.randn(40, 30, 300, generator=torch.Generator().manual_seed(0))
    ridge = Ridge([1e-6, 1e-5])
    with autocast(CPU, True):
        ridge.add(inputs, inputs[..., ::50] + 3)
        weight, bias = ridge.solve()
    torch.testing.assert_close(weight, torch.eye(300)[::50], atol=1e-4, rtol=0)
    torch.testing.assert_close(bias, torch.full((6,), 3.0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("plan", [PLAN, Plan(gelu=(1,), image_size=12, merge=(2, 2))], ids=str)
@torch.no_grad()
def test_repair_in_bfloat16_is_as_good_and_leaves_float32_weights(plan):
    dense, images = tiny_vit(), resize(HELD_OUT, [plan.image_size or 16] * 2)
    exact = vitprune.apply(dense, plan, CALIBRATION)
    with autocast(CPU, True):
        rounded = vitprune.apply(dense, plan, CALIBRATION)
    assert {parameter.dtype for parameter in rounded.parameters()} == {torch.float32}
    errors = [float((model(images) - dense(HELD_OUT)).square().mean()) for model in (rounded, exact)]
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


def test_the_refit_of_channels_in_bfloat16_is_as_good_and_leaves_float32_weights():
    pruner, plan = Pruner(tiny_vit()), Plan(widths={"blocks.0.mlp.fc1": 48, "blocks.1.mlp.fc1": 48})
    kept = ChannelSelector(pruner, lambda: CALIBRATION).kept(plan)
    rounded, exact = (pruner.prune(plan, (), kept, CALIBRATION, bfloat16) for bfloat16 in (True, False))
    assert {parameter.dtype for parameter in rounded.parameters()} == {torch.float32}
    errors = [error(model, pruner.dense) for model in (rounded, exact, pruner.prune(plan, (), kept))]
    assert errors[2] > errors[0] == pytest.approx(errors[1], rel=0.1)
    assert errors[0] != errors[1]


@pytest.mark.parametrize(("offset", "holds"), [(0, True), (1000, False)])
def test_bfloat16_is_refused_where_a_large_offset_swamps_the_signal(offset, holds):
    assert bfloat16_holds(lambda rows: (rows + offset) @ torch.eye(16), HELD_OUT[:, 0, 0]) == holds


def test_batch_statistics_become_those_of_the_given_images_and_dropout_stays_off():
    norm = torch.nn.BatchNorm1d(3)
    model, rows = torch.nn.Sequential(torch.nn.Dropout(), norm).eval(), 5 + 2 * torch.randn(4, 50, 3)
    measure_batch_statistics(model, rows)
    torch.testing.assert_close(norm.running_mean, rows.mean(dim=(0, 1)))
    torch.testing.assert_close(norm.running_var, rows.var(dim=1).mean(dim=0))
    assert (norm.momentum, norm.training) == (0.1, False)


def test_tensors_share_few_learning_rates_that_follow_their_magnitudes():
    model = Pruner(tiny_vit(depth=12)).prune(Plan())
    targets = quick.TeacherOutputs(torch.randn(8, 24), None, None)
    recipe = quick.QuickRecipe(model, unlabelled(random_images(8)), targets, seed=0)
    groups = recipe.optimiser.param_groups
    assert 5 * len(groups) < len(recipe.parameters)
    for group in groups:
        for each in group["params"]:
            exact = quick.TRANSFORMER_LEARNING_RATE * float(each.detach().square().mean().sqrt())
            assert group["lr"] == pytest.approx(exact, rel=0.2)


def test_only_a_cnn_goes_on_at_a_lower_rate_after_a_whole_finetuning():
    def rate(model, is_further):
        targets = quick.TeacherOutputs(torch.randn(8, 4), None, None)
        recipe = quick.QuickRecipe(model, unlabelled(random_images(8)), targets, 0, is_further=is_further)
        return recipe.optimiser.param_groups[0]["lr"]

    cnn, vit = nn.Conv2d(3, 4, 3), tiny_vit()
    assert rate(cnn, True) < rate(cnn, False) / 2 and rate(vit, True) == rate(vit, False)
