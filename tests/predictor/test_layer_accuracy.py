"""JointCompress-v0's accuracy model, on trials whose errors follow a known law."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from vitprune import Plan
from vitprune.core.config import JOINT_ENV
from vitprune.core.layout import REMOVED
from vitprune.core.profile import Sample
from vitprune.predictor import probes
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Layers
from vitprune.store.bundled import open_profile

PROFILE = replace(open_profile("dinov2-small-caltech101", JOINT_ENV), setting=Plan(), samples=(), timings=())
UNITS = Layers(PROFILE)


def squared_error(profile, plan):
    return float(Problem.of(profile).outcome(UNITS.encode(plan)).squared_error)


def halved(block):
    return Plan(widths={f"blocks.{block}.mlp.fc1": 768})


def test_each_site_is_probed_alone_and_the_first_probes_span_the_blocks():
    plans = [UNITS.decode(each) for each in probes.site_probes(UNITS)]
    expected = {Plan(gelu=(block,)) for block in range(12)} | {Plan((block,)) for block in range(11)}
    assert {Plan(each.attention, each.gelu, widths=each.widths) for each in plans} == expected
    assert {(each.attention + each.gelu)[0] for each in plans[:8]} == {0, 3, 6, 9}
    assert not list(probes.site_probes(UNITS.restricted(["width", "bits"])))


@pytest.mark.parametrize("last_over_first", [0.1, 20])
def test_a_few_sites_show_the_trend_of_the_widths_in_other_blocks(last_over_first):
    def trial(choices):
        (group,) = np.compress(UNITS.shapes(choices).levels == REMOVED, PROFILE.groups)
        error = group.errors[-1] * last_over_first ** (group.block / 11 - 0.5)
        return Sample(UNITS.decode(choices), accuracy=PROFILE.accuracy, logit_error=error**0.5)

    def late_over_early(profile):
        return squared_error(profile, halved(10)) / squared_error(profile, halved(1))

    probed = PROFILE.with_samples(map(trial, islice(probes.site_probes(UNITS), 8)))
    correction = late_over_early(probed) / late_over_early(PROFILE)
    assert np.log(correction) == pytest.approx(9 / 11 * np.log(last_over_first), rel=0.2)


@pytest.mark.parametrize("uncut", [Plan(gelu=(8,)), Plan(widths={"patch_embed.proj": 288})], ids=str)
def test_a_kind_that_no_trial_has_cut_gains_nothing_on_one_whose_estimate_was_too_low(uncut):
    def over_halved(profile):
        return squared_error(profile, uncut) / squared_error(profile, halved(5))

    error = (5 * squared_error(PROFILE, halved(5))) ** 0.5
    tried = PROFILE.with_samples([Sample(halved(5), PROFILE.accuracy, logit_error=error)])
    assert over_halved(tried) > over_halved(PROFILE)


@pytest.mark.parametrize(
    ("one", "other", "correlation"),
    [
        (Plan(gelu=(3,)), Plan(gelu=(4,)), 0.6),
        (Plan(gelu=(3,)), Plan(gelu=(5,)), 0.36),
        (Plan(gelu=(3,)), Plan(attention=(3,)), 0.4),
    ],
)
def test_two_removals_add_as_vectors_at_the_angle_of_their_correlation(one, other, correlation):
    both = Plan(one.attention + other.attention, one.gelu + other.gelu)
    lengths = np.sqrt([squared_error(PROFILE, each) for each in (one, other)])
    summed = lengths[0] + lengths[1] * np.exp(1j * np.arccos(correlation))
    assert squared_error(PROFILE, both) == pytest.approx(abs(summed) ** 2)
