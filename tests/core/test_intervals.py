from dataclasses import astuple

import numpy as np
import pytest
from scipy import optimize, stats

from vitprune.core.intervals import drop_interval, images_to_tell, paired_interval, speedup_interval

# The shares of the images that are lost and gained: rare losses, frequent ones, and many both ways.
TRUTHS = [(0.0008, 0), (0.006, 0), (0.012, 0.002), (0.04, 0), (0.055, 0), (0.06, 0.03), (0.2, 0.15), (0.5, 0)]


@pytest.mark.parametrize("images", [50, 500, 5000])
@pytest.mark.parametrize(("lost", "gained"), TRUTHS)
def test_the_interval_covers_the_truth_and_a_verdict_without_a_warning_is_seldom_wrong(images, lost, gained):
    draws = np.random.default_rng(0).multinomial(images, [lost, gained, 1 - lost - gained], 1000)
    cells, counts = np.unique(draws[:, :2], axis=0, return_counts=True)
    low, high = np.array([astuple(paired_interval(*each, images))[1:3] for each in cells]).T
    truth = 100 * (lost - gained)
    assert np.average((low <= truth) & (truth <= high), weights=counts) >= 0.93
    # The limits that are hardest to judge lie just beside the truth.
    assert np.average(high <= truth - 1e-9, weights=counts) <= 0.05
    assert np.average(low > truth, weights=counts) <= 0.05


@pytest.mark.parametrize("cells", [(7, 3, 40), (0, 4, 16), (5, 0, 95), (2, 2, 0)])
def test_the_ends_are_where_pearsons_statistic_under_the_best_fitting_shares_is_critical(cells):
    def pearson(drop):
        def expected(gained):
            return sum(cells) * np.array([gained + drop, gained, 1 - 2 * gained - drop]).clip(1e-12)

        bounds = max(-drop, 0), (1 - drop) / 2
        fit = optimize.minimize_scalar(
            lambda gained: -np.dot(cells, np.log(expected(gained))), bounds=bounds, options={"xatol": 1e-10}
        )
        return ((cells - expected(fit.x)) ** 2 / expected(fit.x)).sum()

    estimate = paired_interval(*cells[:2], sum(cells))
    for end in (estimate.low, estimate.high):
        correction = 1 - 0.5 / abs(cells[0] - cells[1] - sum(cells) * end / 100)
        assert pearson(end / 100) * correction**2 == pytest.approx(stats.chi2.ppf(0.95, 1), rel=1e-3)


def test_the_images_that_are_asked_for_would_tell():
    assert images_to_tell(paired_interval(0, 0, 4), 0.1, 4, (0, 0)) == 4800
    needed = images_to_tell(paired_interval(6, 5, 200), 1, 200, (6, 5))
    high, fewer = (paired_interval(0.03 * each, 0.025 * each, each).high for each in (needed, 0.85 * needed))
    assert high <= 1 < fewer
    assert images_to_tell(paired_interval(2, 0, 200), 1, 200, (2, 0)) is None


def test_equal_shares_on_few_images_still_leave_doubt():
    assert drop_interval(np.full(20, 0.5), np.full(20, 0.5)).high > 5


def test_few_images_without_a_disagreement_still_leave_doubt():
    estimate = drop_interval(np.ones(20, dtype=bool), np.ones(20, dtype=bool))
    assert estimate.measured == 0
    assert estimate.high > 5


def test_speedup_ignores_slow_spells_and_outliers():
    rng = np.random.default_rng(0)
    pace = rng.uniform(1, 3, 41)
    dense, pruned = 30 * pace, 20 * pace * rng.normal(1, 0.01, 41)
    pruned[:3] *= 10
    estimate = speedup_interval(dense, pruned)
    assert estimate.low < estimate.measured < estimate.high
    assert (estimate.low, estimate.high) == pytest.approx((1.5, 1.5), rel=0.01)
