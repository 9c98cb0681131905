"""ViTPrune-v1."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tests.helpers import additive_profile
from vitprune.envs.lookahead_dynamics import DECISIVE_POINTS

PROFILE = additive_profile(np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7]))
ACTIONS = [0, 1, 1, 0, 0, 1, 1, 0]


def play(env_id, actions, speedup=1.2):
    """The observations before each action, the rewards, and the last info."""
    env = gymnasium.make(env_id, profile=PROFILE, target={"speedup": speedup})
    first, _ = env.reset(seed=0)
    observations, rewards, _, _, infos = zip(*map(env.step, actions), strict=True)
    return np.array([first, *observations[:-1]]), rewards, infos[-1]


@pytest.mark.filterwarnings("error::UserWarning")
def test_it_passes_the_checker():
    check_env(gymnasium.make("ViTPrune-v1").unwrapped)


def test_it_only_adds_to_the_observation_of_v0():
    (old, *old_rest), (new, *new_rest) = (play(f"ViTPrune-v{version}", ACTIONS) for version in (0, 1))
    np.testing.assert_array_equal(new[:, :37], old)
    assert new.shape[1] == 44 and new_rest == old_rest


@pytest.mark.parametrize("speedup", [1.2, 1.7, 2.4])
def test_the_last_lookahead_is_the_outcome_of_each_action(speedup):
    kept, removed = (play("ViTPrune-v1", [*ACTIONS[:-1], action], speedup) for action in (0, 1))
    advantage = np.arcsinh((sum(removed[1]) - sum(kept[1])) / DECISIVE_POINTS).clip(-5, 5)
    expected = [advantage, kept[2]["is_success"], removed[2]["is_success"]]
    np.testing.assert_allclose(kept[0][-1, 37:40], expected, atol=1e-3)


def test_make_vec_equals_the_synchronous_one():
    envs = [gymnasium.make_vec("ViTPrune-v1", 3, mode, profile=PROFILE) for mode in (None, "sync")]
    np.testing.assert_allclose(*(each.reset(seed=0)[0] for each in envs), atol=1e-5)
    for actions in np.random.default_rng(0).integers(2, size=(len(ACTIONS), 3)):
        np.testing.assert_allclose(*(each.step(actions)[0] for each in envs), atol=1e-5)
