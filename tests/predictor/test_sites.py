from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import additive_profile, all_masks, made_up_profile
from vitprune import Plan, Target
from vitprune.core.profile import Sample
from vitprune.predictor.sites.error_curve import smoothed_accuracy
from vitprune.predictor.sites.fit import build_problem
from vitprune.predictor.sites.surface import as_percentage
from vitprune.predictor.sites.validation import held_out_fit
from vitprune.predictor.sites.walks import single_site_plans, walk_plans


def test_site_terms_recover_additive_losses_that_counts_cannot():
    site_points, masks = np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7]), all_masks(4)
    problem, truth = build_problem(additive_profile(site_points), Target()), 90 - masks @ site_points
    assert problem.predictor.accuracy(masks) == pytest.approx(truth, abs=0.15)
    assert np.abs(problem.count_predictor.accuracy(masks) - truth).max() > 5


def test_smoothing_keeps_the_mean_accuracy_and_takes_the_order_from_divergence():
    samples = [Sample(Plan(), 90, 0), Sample(Plan((0,)), 84, 0.1), Sample(Plan((1,)), 88, 0.3)]
    assert smoothed_accuracy(samples) == pytest.approx([90, 88, 84])


def test_plans_are_still_ranked_when_no_drop_shows():
    samples = [Sample(Plan(), 90, 0), Sample(Plan((0,)), 91, 0.1), Sample(Plan((1,)), 92, 0.3)]
    assert (np.diff(smoothed_accuracy(samples)) < 0).all()


def test_wrecked_plans_keep_their_order_above_zero():
    percentages = as_percentage(np.array([-500, -20, 0, 0.9, 1, 50, 120]))
    assert (np.diff(percentages, prepend=0) > 0).all()
    assert percentages[-3:].tolist() == [1, 50, 100]


def test_a_wrecked_sample_far_beyond_the_walks_makes_no_site_look_free():
    walks = [Sample(plan, 90 - 7 * len(plan.attention + plan.gelu)) for plan in walk_plans(np.zeros(24))]
    collapsed = Sample(Plan(range(11), range(12)), 0, origin="search")
    without, with_it = (
        build_problem(made_up_profile(12, samples), Target()).predictor.accuracy(
            Plan((9, 10), (10, 11)).mask(12)
        )
        for samples in (walks, [*walks, collapsed])
    )
    assert with_it <= without + 1 < 80


def sampled(loss):
    plans = dict.fromkeys([*walk_plans(np.arange(12)), *single_site_plans(6)])
    return made_up_profile(6, [Sample(plan, 90 - loss(plan.mask(6))) for plan in plans])


def test_the_extra_loss_of_neighbouring_cuts_is_learned_from_the_walks():
    def loss(mask):
        return mask.sum() + 2 * (mask[1:-2:2] & mask[3::2]).sum()

    predictor = build_problem(sampled(loss), Target()).predictor
    for plan in (Plan(gelu=(3, 4, 5)), Plan(gelu=(1, 3, 5))):
        assert predictor.accuracy(plan.mask(6)) == pytest.approx(90 - loss(plan.mask(6)), abs=0.7)


def test_one_ruinous_site_is_not_taken_for_noise():
    predictor = build_problem(sampled(lambda mask: mask.sum() + 60 * mask[10]), Target()).predictor
    assert predictor.accuracy(Plan((0, 5)).mask(6)) == pytest.approx(28, abs=2)


def test_a_sample_lessens_the_uncertainty_of_its_own_plan_most():
    profile, masks = sampled(np.sum), np.array([Plan((3, 4, 5), (5,)).mask(6), Plan((0,), (1, 2, 3)).mask(6)])
    further = [Sample(Plan.from_mask(masks[0]), 86, origin="search")]
    before, after = (
        build_problem(each, Target()).predictor.uncertainty(masks)
        for each in (profile, profile.with_samples(further))
    )
    assert after[0] / before[0] < after[1] / before[1] <= 1.01


def test_a_borrowed_predictor_takes_this_models_scale_from_a_few_samples():
    site_points = np.linspace(1, 3, 12)
    plans = [Plan(), Plan((0, 2), (4,)), Plan((5,), (1, 3))]
    own = made_up_profile(6, [Sample(plan, 70 - 2 * plan.mask(6) @ site_points) for plan in plans])
    problem = build_problem(replace(own, borrowed=sampled(lambda mask: mask @ site_points).samples), Target())
    unseen = Plan((1, 3), (0, 5)).mask(6)
    assert problem.predictor.accuracy(unseen) == pytest.approx(70 - 2 * unseen @ site_points, abs=0.7)
    assert problem.count_predictor.accuracy(unseen) == pytest.approx(70 - 2 * unseen @ site_points, abs=4)


def test_squared_logit_errors_set_the_order_where_a_profile_has_them():
    rows = [(Plan(), 90, 0, 0), (Plan((0,)), 86, 0.1, 2), (Plan((1,)), 89, 0.3, 1)]
    samples = [Sample(*row[:3], logit_error=row[3]) for row in rows]
    assert smoothed_accuracy(samples) == pytest.approx([90, 86, 89])


def test_a_loss_that_grows_with_the_square_of_the_distance_is_followed():
    samples = [Sample(Plan(range(count)), 90 - count**2, divergence=count) for count in range(6)]
    assert smoothed_accuracy(samples) == pytest.approx([sample.accuracy for sample in samples])


def test_held_out_error_is_small_for_a_smooth_loss_and_not_for_noise():
    rng = np.random.default_rng(0)
    smooth, noisy = (
        held_out_fit(sampled(loss)) for loss in (np.sum, lambda mask: mask.any() * rng.uniform(0, 9))
    )
    assert smooth.held_out_error_points < 0.3 < 1.5 < noisy.held_out_error_points
