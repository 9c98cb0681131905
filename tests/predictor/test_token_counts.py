from dataclasses import astuple, replace
from itertools import product

import numpy as np
import pytest

from vitprune import InputError, Plan
from vitprune.core.layout import BlockShape, Layout
from vitprune.predictor.token_counts import ATTENTION_SHARE, MergeModel, distortion

LAYOUT = Layout((BlockShape(17, 8, 32),) * 4, 100, 1, patch_size=4, image_size=16)


def error(model, counts):
    left = np.array(Plan(merge=counts).patches_left(16, 3))
    return float(np.diff(distortion(16, left)) @ model.sensitivities)


def speedup(model, counts):
    tokens = (1 + np.array(Plan(merge=counts).patches_left(16, 3))) / 17
    blocks = ATTENTION_SHARE * tokens[:-1].sum() + (1 - ATTENTION_SHARE) * tokens[1:].sum()
    saved = (3 - blocks - model.overhead * np.count_nonzero(counts)) / 4
    return 1 / (1 - model.token_share * saved + model.first_overhead * any(counts))


def legal_counts():
    for counts in product(range(9), repeat=3):
        try:
            Plan(merge=counts).patches_left(16, 3)
        except InputError:
            continue
        yield counts


@pytest.mark.parametrize("model", [MergeModel((9, 2, 1), 0), MergeModel((1, 3, 2), 0.1, 0.8, 0.05)], ids=str)
def test_no_counts_beat_the_front_by_brute_force(model):
    front = model.front(LAYOUT)
    assert front[0] == ((0, 0, 0), 1)
    assert [each.speedup for each in front] == pytest.approx([speedup(model, c) for c, _ in front], rel=0.005)
    for counts in legal_counts():
        as_fast = next(each for each in front if each.speedup >= 0.995 * speedup(model, counts))
        assert error(model, as_fast.counts) <= error(model, counts) + 1e-9


@pytest.mark.parametrize("wanted", [1, 1.01, 1.2, 1.4, 9])
def test_mildest_setting_is_the_first_on_the_front_that_is_fast_enough(wanted):
    model = MergeModel((1, 3, 2), 0.1, 0.8, 0.05)
    front = model.front(LAYOUT)
    counts = next((each for each in front if each.speedup >= wanted), front[-1]).counts
    assert model.mildest(LAYOUT, "ward", wanted) == Plan(merge=counts, merge_kind="ward")


def test_merges_that_cost_more_than_they_save_are_never_made():
    assert MergeModel((1, 1, 1), 2).front(LAYOUT) == (((0, 0, 0), 1),)


def test_probes_recover_the_model_that_answers_them():
    true = MergeModel((9, 2, 1), 0.3, 0.7, 0.1)
    found = MergeModel.measured(
        LAYOUT,
        "ward",
        lambda plan: error(true, plan.merges(3)) ** 0.5,
        lambda plan: speedup(true, plan.merges(3)),
    )
    assert np.hstack(astuple(found)) == pytest.approx(np.hstack(astuple(true)))


def test_a_single_block_has_nothing_to_merge():
    layout = replace(LAYOUT, blocks=LAYOUT.blocks[:1])
    assert MergeModel.measured(layout, "ward", None, None).front(layout) == (((), 1),)
