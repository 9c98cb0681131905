"""The accuracy model, on sites whose errors follow a known law."""

from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import additive_profile, all_masks, made_up_profile, sample_of
from vitprune import Plan
from vitprune.core.profile import Sample
from vitprune.predictor.error_curve import smoothed_accuracy
from vitprune.predictor.lattice import MapSurface, on_lattice
from vitprune.predictor.probes import single_site_plans, site_groups, walk_plans
from vitprune.predictor.problem import Problem
from vitprune.predictor.validation import held_out_fit


def sampled(error):
    plans = dict.fromkeys([*walk_plans(np.arange(12)), *single_site_plans(6)])
    return made_up_profile(6, [sample_of(plan, error(plan.mask(6))) for plan in plans])


def predicted_error(profile, plan):
    return Problem.of(profile).outcome(plan.mask(profile.depth)).squared_error


def test_site_weights_recover_additive_errors_that_counts_cannot():
    site_errors, masks = np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7]), all_masks(4)
    problem, truth = Problem.of(additive_profile(site_errors)), 90 / (1 + masks @ site_errors / 100)
    assert problem.outcome(masks).accuracy == pytest.approx(truth, abs=0.7)
    counts_alone = replace(on_lattice(problem), ranking=None)
    assert np.abs(counts_alone.outcome(masks).accuracy - truth).max() > 4


def test_smoothing_takes_the_order_from_the_divergence_or_else_from_the_logit_error():
    rows = [(Plan(), 90, 0, 0), (Plan((0,)), 86, 0.1, 2), (Plan((1,)), 89, 0.3, 1)]
    assert (np.diff(smoothed_accuracy([Sample(*row[:3]) for row in rows], 90)) < 0).all()
    with_errors = [Sample(*row[:3], logit_error=row[3]) for row in rows]
    assert smoothed_accuracy(with_errors, 90) == pytest.approx([90, 86, 89], abs=0.15)


def test_plans_are_still_ranked_when_no_drop_shows():
    samples = [Sample(Plan(), 90, 0), Sample(Plan((0,)), 91, 0.1), Sample(Plan((1,)), 92, 0.3)]
    assert (np.diff(smoothed_accuracy(samples, 90)) < 0).all()


def test_a_score_below_zero_still_falls_with_the_error():
    samples = [Sample(Plan(), -5, 0), Sample(Plan((0,)), -6, 0.1), Sample(Plan((1,)), -8, 0.3)]
    assert (np.diff(smoothed_accuracy(samples, -5)) < 0).all()


def test_wrecked_plans_keep_their_order_above_zero_under_map():
    percentages = MapSurface(np.zeros((1, 1))).accuracy(-np.array([-500, -20, 0, 0.9, 1, 50, 120]))
    assert (np.diff(percentages, prepend=0) > 0).all()
    assert percentages[-3:].tolist() == [1, 50, 100]


def test_a_wrecked_sample_far_beyond_the_walks_makes_no_site_look_free():
    profile, plan = sampled(lambda mask: 7 * mask.sum()), Plan((3, 4), (4, 5))
    # Its logit error has stopped growing, as that of a constant model does.
    collapsed = Sample(Plan(range(5), range(6)), 2, origin="search", logit_error=4)
    assert predicted_error(profile.with_samples([collapsed]), plan) >= 0.95 * predicted_error(profile, plan)


@pytest.mark.parametrize("strength", [0.3, 2])
def test_how_much_nearby_cuts_add_together_is_learned_from_the_walks(strength):
    block, kind = np.divmod(np.arange(12), 2)
    angles = 0.6 ** np.abs(block[:, None] - block) * np.where(kind[:, None] == kind, 1 - np.eye(12), 0.4)

    def error(mask):
        return mask.sum() + strength * mask @ angles @ mask

    for plan in (Plan(gelu=(3, 4, 5)), Plan(gelu=(1, 3, 5))):
        assert predicted_error(sampled(error), plan) == pytest.approx(error(plan.mask(6)), rel=0.07)


def test_one_ruinous_site_is_not_taken_for_noise():
    profile = sampled(lambda mask: mask.sum() + 60 * mask[10])
    assert predicted_error(profile, Plan((0, 5))) == pytest.approx(62, rel=0.1)


def test_a_sample_lessens_the_uncertainty_of_its_own_plan_most():
    profile, masks = sampled(np.sum), np.array([Plan((3, 4, 5), (5,)).mask(6), Plan((0,), (1, 2, 3)).mask(6)])
    further = profile.with_samples([sample_of(Plan.from_mask(masks[0]), 4, "search")])
    before, after = (Problem.of(each).uncertainty(masks) for each in (profile, further))
    assert after[0] / before[0] < after[1] / before[1] <= 1.01


def test_a_borrowed_predictor_takes_this_models_scale_from_a_few_samples():
    site_errors, unseen = np.linspace(1, 3, 12), Plan((1, 3), (0, 5))
    plans = [Plan(), Plan((0, 2), (4,)), Plan((5,), (1, 3))]
    own = made_up_profile(6, [sample_of(plan, 3 * plan.mask(6) @ site_errors) for plan in plans])
    own = replace(own, borrowed=sampled(lambda mask: mask @ site_errors).samples)
    profile = replace(own, groups=site_groups(own))
    assert predicted_error(profile, unseen) == pytest.approx(3 * unseen.mask(6) @ site_errors, rel=0.1)


def test_held_out_error_is_small_for_a_smooth_loss_and_not_for_noise():
    rng = np.random.default_rng(0)
    smooth, noisy = (
        held_out_fit(sampled(loss)) for loss in (np.sum, lambda mask: mask.any() * rng.uniform(0, 9))
    )
    assert smooth.held_out_error_points < 0.4 < 1.2 < noisy.held_out_error_points
