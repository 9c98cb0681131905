"""Stable-Baselines3's agents on JointCompress-v0: PPO and DQN, and DDPG as AMC and HAQ use it."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
from stable_baselines3 import DDPG, DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

from vitprune.agents.joint.base import Desk, bits_alone, widths_alone
from vitprune.agents.ppo import HYPERPARAMS
from vitprune.agents.refit import LATER_STEPS_DIVISOR
from vitprune.agents.training import Watch, curves
from vitprune.core.plan import PRECISIONS
from vitprune.envs.joint.batched import BatchedJointEnv
from vitprune.predictor.joint.problem import JointProblem
from vitprune.predictor.joint.space import REMOVED, Choices, action

PARALLEL_EPISODES = 64
BY_BITS = np.array([PRECISIONS.index(each) for each in ("int4", "int8", "float16", "float32")])


def ppo(desk: Desk) -> Iterator[None]:
    layers = len(desk.problem.space)
    sizes = {
        "n_steps": layers,
        "batch_size": layers * PARALLEL_EPISODES // 4,
        "n_epochs": 6,
        "ent_coef": 0.01,
    }
    settings = {**HYPERPARAMS, **sizes, **desk.options.hyperparams}
    return _train(PPO("MlpPolicy", _env(desk), seed=desk.options.seed, device="cpu", **settings), desk)


def dqn(desk: Desk) -> Iterator[None]:
    agent = DQN(
        "MlpPolicy",
        _env(desk),
        learning_rate=2e-3,
        buffer_size=50_000,
        batch_size=256,
        gamma=1.0,
        train_freq=1,
        target_update_interval=10 * PARALLEL_EPISODES,
        exploration_fraction=0.5,
        seed=desk.options.seed,
        device="cpu",
    )
    return _train(agent, desk)


def amc(desk: Desk) -> Iterator[None]:
    """He et al.: a continuous share to prune in each layer, clipped so that the budget can still be met."""
    env = _env(desk, widths_alone, lambda shares: action(_bins(shares, REMOVED), 0))
    return _train(_ddpg(env, desk), desk)


def haq(desk: Desk) -> Iterator[None]:
    """Wang et al.: continuous bit widths, of which the last layers' are lowered until the budget is met."""
    env = _env(desk, bits_alone, lambda shares: action(0, BY_BITS[_bins(shares, len(BY_BITS))]))
    return _train(_ddpg(env, desk), desk)


def _bins(shares: np.ndarray, count: int) -> Choices:
    return np.minimum(shares * count, count - 1).astype(int)


def _ddpg(env: VecEnv, desk: Desk) -> DDPG:
    return DDPG(
        "MlpPolicy",
        env,
        buffer_size=50_000,
        learning_starts=len(desk.problem.space) * PARALLEL_EPISODES,
        gamma=1.0,
        tau=0.02,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.3)),
        policy_kwargs={"net_arch": [64, 64]},
        seed=desk.options.seed,
        device="cpu",
    )


def _env(
    desk: Desk,
    restrict: Callable[[JointProblem], JointProblem] = lambda problem: problem,
    decode: Callable[[np.ndarray], Choices] | None = None,
) -> VecEnv:
    restricted = lru_cache(maxsize=1)(restrict)
    env = BatchedJointEnv(lambda: restricted(desk.problem), PARALLEL_EPISODES, desk.add, decode)
    # One model's plans differ by tenths of a point and another's by tens.
    return VecNormalize(VecMonitor(env), norm_obs=False, gamma=1.0)


def _train(agent: BaseAlgorithm, desk: Desk) -> Iterator[None]:
    """Later rounds go on from the trained agent, and are shorter."""
    agent.set_logger(curves(desk.progress, "" if desk.name == "ppo" else f"{desk.name}/"))
    timesteps, one_round = desk.options.timesteps, len(desk.problem.space) * PARALLEL_EPISODES
    env, logged_every = agent.get_env(), 1 if isinstance(agent, PPO) else PARALLEL_EPISODES
    assert env is not None
    while True:
        steps = max(timesteps // one_round, 1) * one_round
        with desk.progress.task(f"Searching with {desk.name.upper()}", steps) as advance:
            agent.set_env(env, force_reset=True)
            agent.learn(steps, Watch(advance, desk.options.deadline), logged_every, reset_num_timesteps=False)
        yield
        timesteps = desk.options.timesteps // LATER_STEPS_DIVISOR
