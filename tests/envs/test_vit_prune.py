import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings, strategies

from tests.helpers import additive_profile, all_masks
from vitprune import InputError, Plan, Sb3VecEnv, Target
from vitprune.envs.vector import ViTPruneVectorEnv
from vitprune.predictor.problem import Problem
from vitprune.store import bundled

PROFILE = additive_profile(np.array([5, 1, 2, 6, 0.5, 3]), live_tokens=1)
TARGETS = [
    Target(speedup=2.45),
    Target(max_drop=4),
    Target(budget=2),
    Target(max_size_mb=0.85),
    Target(speedup=1.8, max_drop=3, budget=2),
]


def play(env, actions, **options):
    observations, rewards = [env.reset(options=options)[0]], []
    for action in actions:
        observation, reward, terminated, _, info = env.step(int(action))
        observations.append(observation)
        rewards.append(reward)
        assert terminated == (len(rewards) == len(actions))
    return np.array(observations), np.array(rewards), info


def test_observation_does_not_depend_on_the_depth():
    assert (
        gymnasium.make("ViTPrune-v0", profile=PROFILE).reset()[0].shape
        == gymnasium.make("ViTPrune-v0").reset()[0].shape
    )


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_returns_put_every_miss_below_every_hit(target):
    env, problem = gymnasium.make("ViTPrune-v0", profile=PROFILE), Problem.of(PROFILE, target)
    hits, misses = [], []
    for mask in all_masks(3):
        _, rewards, info = play(env, mask, target=target)
        speedup, accuracy = info["predicted_speedup"], info["predicted_accuracy"]
        meets = (
            not mask[0::2].all()
            and speedup >= (target.speedup or 0)
            and 90 - accuracy <= (target.max_drop or 100)
            and target.budget in (None, mask.sum())
            and 1.2 - 0.1 * mask[0::2].sum() - 0.2 * mask[1::2].sum() <= (target.max_size_mb or 9)
        )
        assert (info["plan"], info["is_success"]) == (Plan.from_mask(mask), meets)
        assert rewards.sum() == pytest.approx(problem.predict(mask).objective)
        if meets:
            assert rewards.sum() == pytest.approx(
                100 * (1 - 1 / speedup) if target.wants_fastest else accuracy
            )
        (hits if meets else misses).append(rewards.sum())
    assert max(misses) < min(hits)


def test_penalty_falls_on_the_action_that_makes_the_miss_certain():
    _, rewards, _ = play(gymnasium.make("ViTPrune-v0", profile=PROFILE), [0, 0, 0, 1, 1, 1], budget=4)
    assert np.flatnonzero(rewards < -100).tolist() == [2]


def test_reset_draws_reachable_targets_from_its_seed():
    env = gymnasium.make("ViTPrune-v0", profile=PROFILE)
    first, again, other = (env.reset(seed=seed)[1]["target"] for seed in (1, 1, 2))
    assert first == again != other
    assert play(env, [0, 1, 1, 1, 1, 1], target=first)[2]["is_success"]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_batched_environment_matches_the_plain_one_step_for_step(target):
    actions = np.random.default_rng(0).integers(0, 2, (6, 8))
    batched = Sb3VecEnv(gymnasium.make_vec("ViTPrune-v0", 8, profile=PROFILE, target=target))
    first = batched.reset()
    observations, rewards, _, infos = zip(*map(batched.step, actions), strict=True)
    plain = gymnasium.make("ViTPrune-v0", profile=PROFILE, target=target)
    for episode in range(8):
        seen = [
            first[episode],
            *np.array(observations)[:-1, episode],
            infos[-1][episode]["terminal_observation"],
        ]
        expected_observations, expected_rewards, _ = play(plain, actions[:, episode])
        np.testing.assert_allclose(seen, expected_observations, atol=1e-6)
        np.testing.assert_allclose(np.array(rewards)[:, episode], expected_rewards, atol=1e-4)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(strategies.integers(0, 999), strategies.integers(1, 4), strategies.sampled_from([None, *TARGETS]))
def test_vector_environment_matches_gymnasiums_own_loop_over_plain_ones(seed, count, target):
    def transcript(mode):
        envs = gymnasium.make_vec(
            "ViTPrune-v0", count, mode, profile=PROFILE, target=target, render_mode="ansi"
        )
        actions = np.random.default_rng(seed).integers(0, 2, (16, count))
        return [envs.reset(seed=seed), *((*envs.step(each), envs.render()) for each in actions)]

    assert isinstance(gymnasium.make_vec("ViTPrune-v0", 2), ViTPruneVectorEnv)
    assert data_equivalence(transcript("vector_entry_point"), transcript("sync"))


def test_renderings_show_each_sites_fate():
    frames = {}
    for mode in ("ansi", "rgb_array"):
        env = gymnasium.make("ViTPrune-v0", profile=PROFILE, render_mode=mode)
        env.reset()
        for action in (0, 1, 0):
            env.step(action)
        frames[mode] = env.render()
    assert frames["ansi"].splitlines()[:2] == ["attention # # .", "GELU      - ? ."]
    centres = frames["rgb_array"][16::32, 16::32].reshape(6, 3)
    assert np.unique(centres, axis=0, return_inverse=True)[1].tolist() == [0, 0, 2, 1, 3, 2]


def test_unknown_profile_is_refused_with_the_bundled_names():
    with pytest.raises(InputError, match=bundled.DEFAULT):
        gymnasium.make("ViTPrune-v0", profile="vit-huge")
