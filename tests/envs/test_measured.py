"""The environments whose rewards are a table's."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from vitprune.core.config import TABLE_ENVS
from vitprune.predictor.measured import all_masks, index_of
from vitprune.store.bundled import open_table

pytestmark = pytest.mark.parametrize(("env_id", "name"), TABLE_ENVS.items())


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_passes_the_checker(env_id, name):
    check_env(gymnasium.make(env_id, lookahead=True).unwrapped)


def test_the_return_is_the_tables_accuracy_and_the_regret_is_against_its_best_plan(env_id, name):
    table = open_table(name)
    fast = np.flatnonzero(table.speedups >= 1.4)
    best = fast[table.top1[fast].argmax()]
    masks = all_masks(table.profile.depth)[[best, *fast[:: len(fast) // 5], 0]]
    envs = gymnasium.make_vec(env_id, len(masks), target={"speedup": 1.4})
    envs.reset(seed=0)
    _, rewards, _, _, infos = zip(*map(envs.step, masks.T.astype(int)), strict=True)
    returns, measured = np.sum(rewards, axis=0), table.top1[index_of(masks)]
    assert infos[-1]["measured_accuracy"] == pytest.approx(measured)
    assert returns[:-1] == pytest.approx(measured[:-1]) and returns[-1] < 0
    assert infos[-1]["regret"] == pytest.approx(table.top1[best] - returns)
