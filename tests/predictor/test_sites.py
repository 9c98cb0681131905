import numpy as np
import pytest

from tests.helpers import additive_profile, all_masks, made_up_profile
from vitprune import Plan, Target
from vitprune.core.profile import Sample
from vitprune.predictor.fit import build_problem, smoothed_accuracy
from vitprune.predictor.surface import as_percentage
from vitprune.predictor.walks import walk_plans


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
    wrecked = Sample(Plan(range(11), range(12)), 0, origin="search")
    predictor = build_problem(made_up_profile(12, [*walks, wrecked]), Target()).predictor
    assert predictor.accuracy(Plan((9, 10), (10, 11)).mask(12)) == pytest.approx(62)
