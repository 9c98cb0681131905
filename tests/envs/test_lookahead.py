"""Both environments with `lookahead`."""

from itertools import product

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from tests.helpers import additive_profile
from tests.joint_models import chain_profile
from vitprune import Target
from vitprune.envs.site_lookahead import DECISIVE_POINTS
from vitprune.predictor.problem import Problem
from vitprune.predictor.relaxation import relaxed_optima

PROFILES = {
    "ViTPrune": additive_profile(np.array([6, 0.4, 0.3, 5, 4, 1.0, 0.8, 7])),
    "JointCompress": chain_profile(),
}
ACTIONS = [0, 1, 1, 0, 0, 1, 1, 0]


def play(name, actions, speedup=1.2, lookahead=True):
    """The observations before each action, the rewards, and the last info."""
    env = gymnasium.make(
        f"{name}-v0", profile=PROFILES[name], target={"speedup": speedup}, lookahead=lookahead
    )
    first, _ = env.reset(seed=0)
    observations, rewards, _, _, infos = zip(*map(env.step, actions), strict=True)
    return np.array([first, *observations[:-1]]), rewards, infos[-1]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", PROFILES)
def test_it_passes_the_checker(name):
    check_env(gymnasium.make(f"{name}-v0", lookahead=True).unwrapped)


@pytest.mark.parametrize(("name", "added"), [("ViTPrune", 7), ("JointCompress", 72)])
def test_it_only_adds_to_the_observation(name, added):
    actions = ACTIONS[: gymnasium.make(f"{name}-v0", profile=PROFILES[name]).unwrapped.episodes.problem.steps]
    (old, *old_rest), (new, *new_rest) = (play(name, actions, lookahead=each) for each in (False, True))
    np.testing.assert_array_equal(new[:, :-added], old)
    assert new_rest == old_rest


def test_each_relaxed_optimum_is_near_the_least_lagrangian_of_all_plans():
    problem = Problem.of(PROFILES["JointCompress"], Target(1.5))
    every = problem.outcome(np.array(list(product(*map(problem.options, range(problem.steps))))))
    multipliers, plans = relaxed_optima(problem)
    own = problem.outcome(plans)
    least = (every.squared_error + multipliers[:, None] * problem.cost(every)).min(axis=1)
    np.testing.assert_allclose(own.squared_error + multipliers * problem.cost(own), least, rtol=0.05)


@pytest.mark.parametrize("speedup", [1.2, 1.7, 2.4])
def test_the_last_lookahead_is_the_outcome_of_each_action(speedup):
    kept, removed = (play("ViTPrune", [*ACTIONS[:-1], action], speedup) for action in (0, 1))
    advantage = np.arcsinh((sum(removed[1]) - sum(kept[1])) / DECISIVE_POINTS).clip(-5, 5)
    expected = [advantage, kept[2]["is_success"], removed[2]["is_success"]]
    np.testing.assert_allclose(kept[0][-1, 37:40], expected, atol=1e-3)


@pytest.mark.parametrize("name", PROFILES)
def test_make_vec_equals_the_synchronous_one_on_drawn_targets(name):
    envs = [
        gymnasium.make_vec(f"{name}-v0", 3, mode, profile=PROFILES[name], lookahead=True)
        for mode in (None, "sync")
    ]
    np.testing.assert_allclose(*(each.reset(seed=0)[0] for each in envs), atol=1e-4)
    for actions in np.random.default_rng(0).integers(envs[0].single_action_space.n, size=(len(ACTIONS), 3)):
        ours, theirs = (each.step(actions) for each in envs)
        np.testing.assert_allclose(np.column_stack(ours[:3]), np.column_stack(theirs[:3]), atol=1e-4)
