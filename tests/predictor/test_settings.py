from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.peers import least_merging
from vitprune import Plan
from vitprune.core.plan import MERGE_KINDS
from vitprune.core.profile import BlockShape, Cost, LatencyTable, Layer, Layout
from vitprune.predictor.sites.costs import lever_shares, plan_speedup
from vitprune.predictor.sites.settings import (
    SCHEDULES,
    eased,
    fastest_plan,
    image_sizes,
    merging,
)

LAYOUT = Layout((BlockShape(65, 8, 32, 1, 1),) * 4, 100, None, prefix_tokens=1, patch_size=4, image_size=32)
MS_PER_TOKEN = {
    ("stem", (8,)): 1,
    ("attention", (8,)): 2,
    ("ffn", (8, 32)): 4,
    ("linear", (8,)): 1,
    ("tome", (8,)): 0.5,
    ("gtp", (8,)): 1,
    ("ward", (8,)): 1,
}
TABLE = LatencyTable(
    tuple(
        Cost(Layer(operation, tokens, widths), rate * tokens)
        for (operation, widths), rate in MS_PER_TOKEN.items()
        for tokens in (17, 37, 65)
    )
)
PREDICT = partial(plan_speedup, LAYOUT, TABLE)


def test_cost_at_an_untimed_token_count_lies_on_the_line():
    assert plan_speedup(LAYOUT, TABLE, Plan(image_size=20)) == pytest.approx(65 / 26)
    assert plan_speedup(LAYOUT, TABLE, Plan(image_size=12)) == pytest.approx(65 / 10)


def test_merge_is_paid_on_the_tokens_that_enter_and_pays_back_from_its_own_ffn_on():
    merged_ms = 65 + 6 * 65 + (2 + 0.5) * 65 + 4 * 45 + 2 * 6 * 45
    assert plan_speedup(LAYOUT, TABLE, Plan(merge=(0, 20))) == pytest.approx(25 * 65 / merged_ms)


def test_image_sizes_are_whole_patches_down_to_half_the_side():
    assert image_sizes(LAYOUT) == [28, 24, 20, 16]
    assert image_sizes(replace(LAYOUT, image_size=None)) == []


@given(st.sampled_from([None, 28, 16]), st.sampled_from(SCHEDULES), st.floats(0, 1))
def test_every_schedule_is_one_that_the_model_can_follow(size, schedule, strength):
    left = LAYOUT.tokens_left(merging(LAYOUT, size, "tome", schedule, strength))
    assert left == sorted(left, reverse=True)
    assert left[-1] > LAYOUT.prefix_tokens


@pytest.mark.parametrize("schedule", ["even", "staged"])
@pytest.mark.parametrize("kind", MERGE_KINDS)
def test_least_merging_just_reaches_the_speedup(kind, schedule):
    plan = least_merging(LAYOUT, PREDICT, None, kind, schedule, 1.2)
    assert 1.2 <= plan_speedup(LAYOUT, TABLE, plan) < 1.25


def test_nothing_is_merged_when_the_image_size_is_enough():
    assert least_merging(LAYOUT, PREDICT, 24, "tome", "even", 1.5) == Plan(image_size=24)


def test_fastest_plan_uses_only_the_levers_given():
    assert fastest_plan(LAYOUT, PREDICT, ["resolution"]) == Plan(image_size=16)
    assert fastest_plan(LAYOUT, PREDICT, ["depth"]) == Plan(range(1, 4), range(4))


def test_two_levers_share_what_they_save_together_evenly():
    depth_saves, size_saves = 3 / 25, 1 - 17 / 65
    overlap = depth_saves * size_saves
    expected = np.array([depth_saves, size_saves]) - overlap / 2
    shares = lever_shares(LAYOUT, TABLE, Plan(gelu=(0,), image_size=16))
    assert [shares.depth, shares.resolution] == pytest.approx(expected / expected.sum())
    assert shares.tokens == shares.dead_tokens == 0


@pytest.mark.parametrize(
    ("setting", "milder"),
    [
        (Plan(image_size=24, merge=(0, 10)), Plan(image_size=24, merge=(0, 8))),
        (Plan(image_size=24), Plan(image_size=28)),
        (Plan(image_size=28), Plan()),
        (Plan(), Plan()),
    ],
    ids=str,
)
def test_eased_setting_merges_less_or_else_takes_the_next_larger_size(setting, milder):
    assert eased(LAYOUT, setting) == milder


def test_a_table_from_before_a_kind_of_merge_existed_is_measured_again():
    older = LatencyTable(tuple(cost for cost in TABLE.costs if cost.layer.operation != "ward"))
    assert (TABLE.covers(settings=True), older.covers(settings=True)) == (True, False)
