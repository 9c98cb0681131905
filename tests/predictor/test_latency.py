"""The latency model, on layers whose times are known."""

from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import all_masks, made_up_profile
from vitprune import InputError, Plan, Target
from vitprune.core.layout import KernelCost
from vitprune.core.profile import TimedPlan
from vitprune.predictor.lever_shares import lever_shares
from vitprune.predictor.probes import depth_probes
from vitprune.predictor.problem import Problem
from vitprune.predictor.reach import cheapest_of_budget, check_reachable

FOUR = made_up_profile(4, [])
# Without timings at fewer rows, every layer's time follows its tokens.
BY_TOKENS = replace(
    FOUR,
    layers=tuple(
        replace(each, costs=tuple(c for c in each.costs if c.row_share == 1)) for each in FOUR.layers
    ),
)
MODEL = Problem.of(BY_TOKENS).latency_model


def seeing(depth):
    masks = all_masks(depth)
    return masks[~masks[:, 0::2].all(axis=1)]


@pytest.mark.parametrize(
    ("live_tokens", "plan", "latency_ms"),
    [
        (None, Plan(), 1 + 3 * 6),
        (None, Plan((0,), (0, 2)), 1 + 1 + 6 + 3),
        (1, Plan(), 1 + 6 + 6 + 0.8),
        # Removing the last attention layer makes the block before it nearly free too.
        (1, Plan((2,)), 1 + 6 + 0.8 + 0.4),
        (1, Plan((0,), (2,)), 1 + 4 + 6 + 0.5),
    ],
)
def test_latency_equals_a_sum_by_hand(live_tokens, plan, latency_ms):
    problem = Problem.of(made_up_profile(3, [], live_tokens))
    assert problem.predict(plan.mask(3)).speedup == pytest.approx(19 / latency_ms)
    assert problem.latency_model.speedup(plan) == pytest.approx(19 / latency_ms)


@pytest.mark.parametrize("live_tokens", [None, 1])
@pytest.mark.parametrize("depth", [2, 4])
def test_a_few_whole_models_correct_kernels_that_were_timed_too_fast(depth, live_tokens):
    profile = made_up_profile(depth, [], live_tokens)
    truth = Problem.of(profile)
    timings = [TimedPlan(plan, truth.latency_model.speedup(plan)) for plan in depth_probes(depth)]
    layers = [
        replace(
            each,
            costs=tuple(
                replace(c, latency_ms=c.latency_ms * (0.5, 0.8)[(each.site or 0) % 2]) for c in each.costs
            ),
        )
        for each in profile.layers
    ]
    wrong = replace(profile, layers=tuple(layers))
    before, after = (
        Problem.of(each).predict(seeing(depth)).speedup for each in (wrong, wrong.with_timings(timings))
    )
    assert before != pytest.approx(truth.predict(seeing(depth)).speedup, rel=0.2)
    assert after == pytest.approx(truth.predict(seeing(depth)).speedup, rel=0.03)


@pytest.mark.parametrize("live_tokens", [None, 1])
def test_no_plan_that_sees_the_image_beats_the_smallest(live_tokens):
    problem = Problem.of(made_up_profile(4, [], live_tokens))
    assert problem.greatest_speedup == pytest.approx(problem.predict(seeing(4)).speedup.max())


@pytest.mark.parametrize(
    ("target", "limit"),
    [(Target(speedup=4), "3.16x"), (Target(budget=6), "at most 5"), (Target(max_size_mb=0.3), "0.4. MB")],
)
def test_target_out_of_reach_names_the_limit(target, limit):
    with pytest.raises(InputError, match=limit):
        check_reachable(Problem.of(made_up_profile(3, []), target))


@pytest.mark.parametrize("live_tokens", [None, 1])
@pytest.mark.parametrize("target", [Target(2), Target(max_size_mb=1)], ids=str)
def test_the_cheapest_plan_of_each_budget_matches_brute_force(target, live_tokens):
    problem, masks = Problem.of(made_up_profile(4, [], live_tokens), target), seeing(4)
    costs = problem.cost(problem.outcome(masks))
    for budget in range(8):
        found = cheapest_of_budget(problem, budget)
        least = costs[masks.sum(axis=1) == budget].min()
        assert (found.sum(), problem.cost(problem.outcome(found))) == pytest.approx((budget, least))


def test_a_smaller_image_shrinks_the_blocks_by_its_tokens_and_the_stem_by_its_pixels():
    assert MODEL.speedup(Plan(image_size=20)) == pytest.approx(25 / (25 / 64 + 24 * 26 / 65))


def test_a_layer_that_was_timed_on_fewer_rows_follows_that_timing():
    slow = KernelCost("float32", 1, 1, 0.9, row_share=0.25)
    stem = replace(BY_TOKENS.layers[0], costs=(*BY_TOKENS.layers[0].costs, slow))
    model = Problem.of(replace(BY_TOKENS, layers=(stem, *BY_TOKENS.layers[1:]))).latency_model
    assert model.speedup(Plan(image_size=16)) == pytest.approx(25 / (0.9 + 24 * 17 / 65))


def test_a_merge_pays_back_from_its_own_ffn_on_and_its_own_time_is_fitted():
    def speedup(count, merge_ms):
        return 25 / (1 + 6 + 2 + merge_ms + (4 + 12) * (65 - count) / 65)

    timings = [
        TimedPlan(Plan(), 1),
        TimedPlan(Plan(merge=(0, 1)), speedup(1, 2)),
        TimedPlan(Plan(merge=(0, 30)), speedup(30, 2)),
    ]
    model = Problem.of(replace(BY_TOKENS, setting=Plan(merge=(0, 1))).with_timings(timings)).latency_model
    assert model.speedup(Plan(merge=(0, 20))) == pytest.approx(speedup(20, 2), rel=0.02)


def test_two_levers_share_what_they_save_together_evenly():
    depth_saves, size_saves = 3 / 25, 1 - (1 / 4 + 24 * 17 / 65) / 25
    overlap = depth_saves * (1 - 17 / 65)
    expected = np.array([depth_saves, size_saves]) - overlap / 2
    shares = lever_shares(MODEL, Plan(gelu=(0,), image_size=16))
    assert [shares.depth, shares.resolution] == pytest.approx(expected / expected.sum())
    assert shares.tokens == shares.dead_tokens == 0
