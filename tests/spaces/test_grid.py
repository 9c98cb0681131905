import pytest

from vitprune import Plan
from vitprune.spaces.grid import tune


def merging_for(speedup):
    """By a table that holds each merged token to be worth a thousandth."""
    return Plan(merge=(round(1000 * (speedup - 1)),))


@pytest.mark.parametrize("worth", [0.0008, 0.001, 0.0012])
def test_tuning_reaches_the_aim_however_the_table_errs(worth):
    def measure(plan):
        return 1 + worth * plan.merge[0]

    assert 1.584 <= measure(tune(merging_for, 1.6, measure)) <= 1.632


def test_a_recipe_that_never_gets_fast_enough_is_given_up():
    assert tune(merging_for, 1.6, lambda plan: 1.4) is None
