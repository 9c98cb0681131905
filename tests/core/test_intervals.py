import numpy as np
import pytest

from vitprune.core.intervals import drop_interval, speedup_interval


def test_drop_interval_covers_the_true_drop_19_times_in_20():
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(1000):
        # Both right, only the dense model right, only the pruned model right, both wrong.
        cell = rng.choice(4, 400, p=[0.8, 0.06, 0.03, 0.11])
        estimate = drop_interval(cell <= 1, cell % 2 == 0)
        covered += estimate.low <= 3 <= estimate.high
    assert 930 <= covered <= 975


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
