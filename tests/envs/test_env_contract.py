"""The contract that both environment IDs keep."""

import pickle
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as check_gymnasium
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env as check_sb3
from stable_baselines3.common.vec_env import VecMonitor

import vitprune
from vitprune import InputError, Plan, Target
from vitprune.agents.exact import Exact
from vitprune.agents.greedy import Greedy
from vitprune.core.config import DEPTH_ENV, ENVIRONMENTS, JOINT_ENV
from vitprune.core.storage import write_json
from vitprune.store import bundled

pytestmark = pytest.mark.parametrize("env_id", ENVIRONMENTS)

FOREIGN_LIMITS = {DEPTH_ENV: {"fewer_params": 50}, JOINT_ENV: {"budget": 3}}


def episode(env, **reset):
    """Each step's five values, under random actions that are the same on every call."""
    env.reset(seed=0, **reset)
    env.action_space.seed(0)
    steps = [env.step(env.action_space.sample())]
    while not steps[-1][2]:
        steps.append(env.step(env.action_space.sample()))
    return steps


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_bundled_profile_passes_both_checkers(env_id):
    for profile in [*bundled.names(env_id), "training"]:
        env = gymnasium.make(f"vitprune:{env_id}", profile=profile)
        check_gymnasium(env.unwrapped)
        check_sb3(env)


def drawn_profiles(env, resets=20):
    """The profiles that seeded resets draw."""
    drawn = []
    for seed in range(resets):
        env.reset(seed=seed)
        drawn.append(env.unwrapped.profile)
    return drawn


def test_the_splits_share_no_model_and_data_and_reset_draws_all_of_each(env_id):
    kind, drawn = env_id, {}
    for split, names in bundled.splits(kind).items():
        profiles = drawn_profiles(gymnasium.make(env_id, profile=split))
        assert len(set(map(id, profiles))) == len(names) > 0
        drawn[split] = {(each.model, each.data) for each in profiles}
    assert not drawn["training"] & drawn["held-out"]


def test_an_episode_on_a_drawn_profile_is_that_of_the_profile_alone(env_id):
    env = gymnasium.make(env_id, profile="training", target={"speedup": 1.3})
    steps = episode(env)
    for profiles in ([env.unwrapped.profile], lambda rng: env.unwrapped.profile):
        alone = gymnasium.make(env_id, profile=profiles, target={"speedup": 1.3})
        assert data_equivalence(episode(alone), steps)


@pytest.mark.parametrize("profile", ["training", "generated"])
def test_a_pickled_environment_plays_the_same(env_id, profile):
    env = gymnasium.make(env_id, profile=profile)
    assert data_equivalence(episode(pickle.loads(pickle.dumps(env))), episode(env))


def test_each_reset_generates_another_profile(env_id):
    first, second = drawn_profiles(gymnasium.make(env_id, profile="generated", target={"speedup": 1.3}), 2)
    assert first.groups != second.groups and first.model.startswith("generated from")


@pytest.mark.filterwarnings("error")
def test_make_warns_of_nothing_and_draws_targets_at_which_a_plan_still_works(env_id):
    env = gymnasium.make(env_id)
    problem = env.unwrapped.episodes.problem
    target = max((env.reset(seed=seed)[1]["target"] for seed in range(20)), key=lambda each: each.speedup)
    searcher = (Exact if env_id == DEPTH_ENV else Greedy)("best")
    best = problem.predict(problem.encode(searcher.propose(replace(problem, target=target))[0]))
    assert best.speedup >= target.speedup > 1.1 and best.accuracy >= 0.9 * problem.profile.accuracy


def test_stable_baselines_trains_on_the_vector_form_through_the_adapter(env_id):
    envs = vitprune.Sb3VecEnv(gymnasium.make_vec(env_id, 4, target={"speedup": 1.2}))
    steps = envs.env.episodes.problem.steps
    agent = PPO("MlpPolicy", VecMonitor(envs), n_steps=steps, batch_size=4 * steps, n_epochs=1, seed=0).learn(
        1
    )
    assert [each["l"] for each in agent.ep_info_buffer] == [steps] * 4
    with pytest.raises(InputError, match="make_vec"):
        vitprune.Sb3VecEnv(gymnasium.make(env_id))


def test_a_run_folder_named_like_a_split_is_opened(env_id, tmp_path, monkeypatch):
    own = replace(gymnasium.make(env_id).unwrapped.profile, model="mine")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "training").mkdir()
    assert gymnasium.make(env_id, profile="training").unwrapped.profile.model != "mine"
    write_json(tmp_path / "training/profile.json", own)
    assert gymnasium.make(env_id, profile="training").unwrapped.profile == own


@pytest.mark.parametrize(
    ("profiles", "message"), [([], "is empty"), ([3], "not int"), (lambda _: {}, "not dict")]
)
def test_what_is_no_profile_is_refused(env_id, profiles, message):
    with pytest.raises(InputError, match=message):
        gymnasium.make(env_id, profile=profiles)


def test_make_vec_draws_a_profile_at_each_reset(env_id):
    envs = gymnasium.make_vec(env_id, 2, profile="training", target={"speedup": 1.2})
    assert len({envs.reset(seed=seed)[0][0].tobytes() for seed in range(6)}) > 1


def test_only_the_last_info_has_the_plan_and_its_predictions(env_id):
    *earlier, last = (info for *_, info in episode(gymnasium.make(env_id, target={"speedup": 1.2})))
    assert not any(earlier)
    kinds = {"plan": Plan, "predicted_accuracy": float, "predicted_speedup": float, "is_success": bool}
    assert {key: type(value) for key, value in last.items()} == kinds
    assert last["is_success"] and last["predicted_speedup"] >= 1.2


def test_a_target_may_be_a_mapping_in_the_constructor_or_in_reset(env_id):
    expected = episode(gymnasium.make(env_id, target=Target(speedup=2)))
    assert data_equivalence(episode(gymnasium.make(env_id, target={"speedup": 2})), expected)
    for options in ({"speedup": 2}, {"target": {"speedup": 2}}, {"target": Target(speedup=2)}):
        assert data_equivalence(episode(gymnasium.make(env_id), options=options), expected)
    assert not data_equivalence(episode(gymnasium.make(env_id, target={"speedup": 2.4})), expected)


def test_make_vec_steps_as_single_environments_do(env_id):
    steps = episode(gymnasium.make(env_id, target={"speedup": 2}))
    envs = gymnasium.make_vec(env_id, 2, target={"speedup": 2})
    envs.reset(seed=0)
    envs.single_action_space.seed(0)
    for observation, reward, terminated, _, _ in steps:
        observations, rewards, ends, _, infos = envs.step(np.full(2, envs.single_action_space.sample()))
        np.testing.assert_allclose(observations, [observation] * 2, atol=1e-6)
        assert (rewards, ends.tolist()) == (pytest.approx(reward), [terminated] * 2)
    assert list(infos["plan"]) == [steps[-1][4]["plan"]] * 2


@pytest.mark.parametrize("mode", ["ansi", "rgb_array"])
def test_a_rendering_follows_the_episode(env_id, mode):
    env = gymnasium.make(env_id, render_mode=mode)
    env.reset(seed=0)
    first = env.render()
    episode(env)
    last = env.render()
    assert not np.array_equal(first, last)
    if mode == "ansi":
        assert isinstance(last, str)
    else:
        assert (last.dtype, last.shape, last.shape[2]) == (np.uint8, first.shape, 3)


def test_a_step_before_the_start_or_after_the_end_needs_a_reset(env_id):
    env = gymnasium.make(env_id).unwrapped
    for _ in range(2):
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(0)
        episode(env)


@pytest.mark.parametrize("action", [-1, 36, 0.5, "keep", [0, 0], None], ids=str)
def test_an_action_outside_the_space_is_refused_and_changes_nothing(env_id, action):
    env, untouched = (gymnasium.make(env_id).unwrapped for _ in range(2))
    for each in (env, untouched):
        each.reset(seed=0)
    with pytest.raises(InputError, match=f"from 0 to {env.action_space.n - 1}"):
        env.step(action)
    assert data_equivalence(env.step(1), untouched.step(1))


def test_a_limit_that_the_environment_lacks_is_refused(env_id):
    for limit in (FOREIGN_LIMITS[env_id], {"speed_up": 2}):
        with pytest.raises(InputError, match=next(iter(limit))):
            gymnasium.make(env_id, target=limit)
        with pytest.raises(InputError, match=next(iter(limit))):
            gymnasium.make(env_id).reset(options=limit)


def test_a_speedup_out_of_reach_warns_and_is_missed(env_id):
    with pytest.warns(UserWarning, match="No plan reaches 900x"):
        env = gymnasium.make(env_id, target={"speedup": 900})
    assert not episode(env)[-1][4]["is_success"]
