from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import made_up_profile
from vitprune.core.profile import Sample
from vitprune.predictor.lattice import fit_surface
from vitprune.predictor.probes import walk_plans

WALKS = walk_plans(np.zeros(24))


def surface(accuracy):
    samples = tuple([Sample(plan, accuracy(len(plan.attention), len(plan.gelu))) for plan in WALKS])
    # Finetuned walks are taken as they were measured, with no smoothing.
    return fit_surface(replace(made_up_profile(12, samples), trained_walks=samples)).table


def test_a_plane_is_kept_everywhere():
    attention, gelu = np.mgrid[:13, :13]
    assert surface(lambda a, g: 90 - a - 2 * g) == pytest.approx(90 - attention - 2 * gelu)


def test_a_loss_that_levels_off_on_the_walks_does_not_turn_into_a_gain_beyond_them():
    table = surface(lambda a, g: 90 - a - 2 * g + g**2 / 8)
    # The parabola is least at 8 GELUs, where the walk ends with a mean step of 1.
    assert table[0, 7:] == pytest.approx([82.125, 82, 81.5, 81, 80.5, 80])


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 2**31))
def test_no_removal_is_predicted_to_gain_however_noisy_the_samples(seed):
    rng = np.random.default_rng(seed)
    table = surface(lambda a, g: 80 - 3 * np.sqrt(a + g) + rng.normal())
    assert max(np.diff(table, axis=0).max(), np.diff(table, axis=1).max()) <= 0


def test_a_collapse_at_the_end_of_the_walks_leaves_their_start_alone():
    table = surface(lambda a, g: 90 - 2 * (a + g) if a + g < 7 else 5)
    assert table[2, :4] == pytest.approx([86, 84, 82, 80])
