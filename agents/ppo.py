"""Stable-Baselines3's PPO, trained on ViTPrune-v0 for the problem's target."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Masks
from vitprune.core.problem import Policy, Problem
from vitprune.core.progress import Deadline, Progress
from vitprune.envs.batched import BatchedEnv
from vitprune.envs.dynamics import OBSERVATION_VERSION, Episodes

PARALLEL_EPISODES = 64
REWARD_UNIT_POINTS = 10.0
# An episode is short and only its sum counts, so nothing is discounted. With less entropy, the policy
# settles on the first plan that meets the target.
HYPERPARAMS = {"gamma": 1.0, "gae_lambda": 0.9, "learning_rate": 2e-3, "n_epochs": 4, "ent_coef": 0.2}


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    """Proposes the best plans of all the episodes played, the trained policy's own among them."""
    shortlist = Shortlist("ppo", problem, options, progress)
    agent = train(shortlist.problem, options, progress, shortlist.add)
    shortlist.add(roll_out(agent, shortlist.problem))
    weights = {name: tensor.numpy() for name, tensor in agent.policy.state_dict().items()}
    return shortlist.proposals(Policy(weights, OBSERVATION_VERSION))


def train(
    problem: Problem, options: SearchOptions, progress: Progress, on_plans: Callable[[Masks], object]
) -> PPO:
    env = _CentredRewards(BatchedEnv(problem, PARALLEL_EPISODES, on_plans))
    sizes = {"n_steps": problem.sites, "batch_size": problem.sites * PARALLEL_EPISODES // 4}
    agent = _make_agent(env, {**sizes, **options.hyperparams}, options.seed)
    agent.set_logger(Logger(None, [_Curves(progress)]))
    with progress.task("Searching with PPO", options.timesteps) as advance:
        return agent.learn(options.timesteps, _Watch(advance, options.deadline))


def check_hyperparams(hyperparams: Mapping[str, Any]) -> None:
    """Trains for a moment on a toy task, since PPO notices most bad values only then."""
    try:
        with warnings.catch_warnings(action="ignore"):
            agent = _make_agent("CartPole-v1", {"n_steps": 8, "batch_size": 8, **hyperparams}, seed=0)
            agent.set_logger(Logger(None, []))
            agent.learn(1)
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise InputError(f"PPO refuses --hyperparams {dict(hyperparams)}: {first_line(error)}.") from error


def _make_agent(env: VecEnv | str, settings: Mapping[str, Any], seed: int) -> PPO:
    return PPO("MlpPolicy", env, seed=seed, device="cpu", **{**HYPERPARAMS, **settings})


def roll_out(agent: PPO, problem: Problem) -> Masks:
    """The plan of one episode in which the policy always takes its likeliest action."""
    episodes = Episodes(problem)
    observations = episodes.reset(problem.target.limits()[None])
    while not episodes.done:
        observations, _ = episodes.step(agent.predict(observations, deterministic=True)[0])
    return episodes.masks


class _CentredRewards(VecEnvWrapper):
    """Takes out the dense model's worth, which no action changes and which would swamp the critic."""

    def __init__(self, env: BatchedEnv) -> None:
        super().__init__(VecMonitor(env))
        self._episodes = env.episodes

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        rewards = rewards - dones * self._episodes.dense_value()
        return observations, rewards / REWARD_UNIT_POINTS, dones, infos


class _Watch(BaseCallback):
    def __init__(self, advance: Callable[[int], object], deadline: Deadline) -> None:
        super().__init__()
        self._advance, self._deadline = advance, deadline

    def _on_step(self) -> bool:
        self._advance(self.training_env.num_envs)
        return not self._deadline.passed


class _Curves(KVWriter):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def write(self, key_values: Mapping[str, Any], key_excluded: Mapping[str, Any], step: int = 0) -> None:
        for tag, number in key_values.items():
            if "tensorboard" not in key_excluded[tag]:
                self._progress.scalar(tag, float(number), step)
