import numpy as np
import pytest

from tests.helpers import shared_file
from vitprune import InputError, Plan
from vitprune.data.map_table import read_map_table
from vitprune.predictor.polynomial import Polynomial, fit_map
from vitprune.predictor.probes import walk_plans


@pytest.fixture(scope="module")
def deit_b():
    table = read_map_table(shared_file("map-deit-b.csv"), layers=12)
    return fit_map(table.attention_removed, table.gelu_removed, table.accuracy, depth=12)


def test_deit_b_cross_validation_errors(deit_b):
    assert [each.mae for each in deit_b.validation] == pytest.approx(
        [1.5287, 0.4401, 0.4753, 0.5383], abs=1e-4
    )
    assert [each.rmse for each in deit_b.validation] == pytest.approx(
        [2.0077, 0.5923, 0.7434, 1.0712], abs=1e-4
    )


def test_deit_b_coefficients(deit_b):
    expected = [14.487768, 99.941212, 29.494729, -45.806797, -14.036766, -2.444222]
    assert deit_b.coefficients == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("budget", "expected"), [(8, (2, 6, 74.25)), (10, (2, 8, 71.62))])
def test_deit_b_splits(deit_b, budget, expected):
    split = deit_b.best_split(budget)
    assert (split.attention, split.gelu, split.predicted_accuracy) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(("budget", "expected"), [(8, (4, 4, 73.95)), (10, (5, 5, 70.60))])
def test_published_coefficients_give_the_published_splits(budget, expected):
    coefficients = np.array([31.684374, 50.653461, 39.298158, -19.795489, -8.338992, -11.704586])
    split = Polynomial(12, 2, coefficients).best_split(budget)
    assert (split.attention, split.gelu, split.predicted_accuracy) == pytest.approx(expected, abs=0.005)


def test_fit_recovers_a_known_cubic():
    attention, gelu = np.mgrid[:5, :5].reshape(2, -1)
    fitted = fit_map(attention, gelu, 90 - 0.1 * attention**3 - attention * gelu, depth=8)
    assert fitted.degree == 3
    assert fitted.at(6, 1) == pytest.approx(90 - 21.6 - 6)


def test_budget_beyond_the_model_is_refused():
    with pytest.raises(InputError, match="0 to 8"):
        Polynomial(4, 1, np.ones(3)).best_split(9)


def test_walks_remove_the_least_harmful_site_at_each_step():
    attention_harm, gelu_harm = (3, 1, 2), (1, 3, 2)
    plans = walk_plans(np.ravel([attention_harm, gelu_harm], order="F"))
    attention_only = [Plan((1,)), Plan((1, 2))]
    gelu_only = [Plan((), (0,)), Plan((), (0, 2))]
    in_turn = [Plan((1,), (0,)), Plan((1,), (0, 2))]
    assert sorted(plans, key=str) == sorted([Plan(), *attention_only, *gelu_only, *in_turn], key=str)
