import numpy as np
import pytest

from tests.helpers import shared_file
from vitprune.core.analysis import MapSamples
from vitprune.data.map_table import read_map_table
from vitprune.predictor import studies
from vitprune.predictor.polynomial import fit_map, fit_maps


def bowl(depth, attention_weight, gelu_weight):
    attention, gelu = np.mgrid[0:depth:2, 0:depth:2].reshape(2, -1)
    loss = attention_weight * (attention / depth) ** 2 + gelu_weight * (gelu / depth) ** 2
    return MapSamples(attention, gelu, 90 - loss, depth)


def test_fitting_many_rows_at_once_equals_fitting_each():
    samples = bowl(8, 30, 10)
    rows = samples.accuracy + np.random.default_rng(0).normal(0, 2, (6, len(samples.accuracy)))
    for row, together in zip(rows, fit_maps(*samples[:2], rows, 8), strict=True):
        assert together.coefficients == pytest.approx(fit_map(*samples[:2], row, 8).coefficients)


def test_a_steep_bowl_keeps_its_split_under_noise_and_a_flat_one_does_not():
    steep, flat = (studies.stability_study(bowl(8, 3 * scale, scale), 4, seed=0) for scale in (100, 0.01))
    assert (steep.attention, steep.gelu, steep.layers_moved) == (1, 3, (100, 0, 0))
    assert flat.layers_moved[0] < 40
    assert sum(flat.layers_moved) == pytest.approx(100)


def test_transfer_prices_the_other_models_split_on_our_own_bowl():
    split = studies.transfer_study(bowl(8, 48, 16), bowl(12, 10, 30), "other").splits[3]
    assert (split.budget, split.own_attention, split.borrowed_attention) == (4, 1, 3)
    assert split.predicted_loss_points == pytest.approx((48 * 9 + 16 - 48 - 16 * 9) / 64)


def test_stability_on_the_deit_b_table_starts_from_its_known_split():
    study = studies.stability_study(read_map_table(shared_file("map-deit-b.csv"), 12), 8, seed=0)
    assert (study.attention, study.gelu) == (2, 6)
    assert np.argmax(study.layers_moved) == 0
