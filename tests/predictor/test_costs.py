from collections import Counter
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest

from tests.helpers import all_masks, made_up_profile
from vitprune import InputError, Plan, Target
from vitprune.core.profile import LatencyTable
from vitprune.predictor.sites.costs import (
    PlanCosts,
    dense_layers,
    plan_layers,
    smallest_mask,
    stem_layer,
)
from vitprune.predictor.sites.probes import fit_costs, probe_plans
from vitprune.predictor.sites.reach import check_reachable


def costs_of(profile):
    return PlanCosts(profile.layout, profile.latency)


@pytest.mark.parametrize(
    ("live_tokens", "plan", "latency_ms"),
    [
        (None, Plan(), 1 + 3 * 6),
        (None, Plan((0,), (0, 2)), 1 + 1 + 6 + 3),
        (1, Plan(), 1 + 6 + 6 + 0.6),
        # Removing the last attention layer makes the block before it nearly free too.
        (1, Plan((2,)), 1 + 6 + 0.6 + 0.4),
        (1, Plan((0,), (2,)), 1 + 4 + 6 + 0.3),
    ],
)
def test_latency_equals_a_sum_by_hand(live_tokens, plan, latency_ms):
    costs = costs_of(made_up_profile(3, [], live_tokens))
    assert costs.latency_ms(plan.mask(3)) == pytest.approx(latency_ms)
    assert costs.speedup(plan.mask(3)) == pytest.approx(19 / latency_ms)


@pytest.mark.parametrize("live_tokens", [None, 1])
@pytest.mark.parametrize("depth", [1, 2, 4])
def test_probes_are_enough_to_predict_every_plan(depth, live_tokens):
    profile = made_up_profile(depth, [], live_tokens)
    layout, true_ms = profile.layout, {cost.layer: cost.latency_ms for cost in profile.latency.costs}
    models = [
        dense_layers(layout),
        [stem_layer(layout)],
        *(plan_layers(layout, p) for p in probe_plans(depth)),
    ]
    timings = [sum(true_ms[layer] * times for layer, times in Counter(layers).items()) for layers in models]
    fitted = PlanCosts(layout, LatencyTable(fit_costs(chain(*models), models, timings)))
    masks = all_masks(depth)
    masks = masks[~masks[:, 0::2].all(axis=1)]
    assert fitted.latency_ms(masks) == pytest.approx(costs_of(profile).latency_ms(masks))


@pytest.mark.parametrize("live_tokens", [None, 1])
def test_no_plan_that_sees_the_image_beats_the_smallest(live_tokens):
    costs, masks = costs_of(made_up_profile(4, [], live_tokens)), all_masks(4)
    seeing = masks[~masks[:, 0::2].all(axis=1)]
    assert costs.speedup(smallest_mask(4)) == pytest.approx(np.max(costs.speedup(seeing)))


@pytest.mark.parametrize(
    ("target", "limit"),
    [(Target(speedup=4), "3.16x"), (Target(budget=6), "at most 5"), (Target(max_size_mb=0.3), "0.40 MB")],
)
def test_target_out_of_reach_names_the_limit(target, limit):
    profile = made_up_profile(3, [])
    costs = PlanCosts(profile.layout, profile.latency)
    with pytest.raises(InputError, match=limit):
        check_reachable(costs, target, costs.greatest_speedup, "depth")


def test_incomplete_table_is_refused():
    profile = made_up_profile(3, [])
    with pytest.raises(InputError, match="lacks"):
        costs_of(replace(profile, latency=LatencyTable(profile.latency.costs[:2])))


@pytest.mark.parametrize("live_tokens", [None, 1])
@pytest.mark.parametrize("budget", range(8))
def test_fastest_and_smallest_plan_of_a_budget_match_brute_force(budget, live_tokens):
    profile, masks = made_up_profile(4, [], live_tokens), all_masks(4)
    costs = PlanCosts(profile.layout, profile.latency)
    masks, fastest = (
        masks[(masks.sum(axis=1) == budget) & ~masks[:, 0::2].all(axis=1)],
        costs.fastest_mask(budget),
    )
    assert (fastest.sum(), costs.speedup(fastest)) == pytest.approx((budget, costs.speedup(masks).max()))
    assert costs.least_size_mb(budget) == pytest.approx(costs.size_mb(masks).min())
