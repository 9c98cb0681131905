"""Stable-Baselines3's PPO: one policy for drawn targets, or training toward the problem's own."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.agents.imitation import imitate
from vitprune.agents.policy import GuardedPolicy, restored, roll_out, stored
from vitprune.agents.training import CentredRewards, Watch, curves
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Floats
from vitprune.core.problem import Problem
from vitprune.core.progress import Progress
from vitprune.core.target import Target
from vitprune.envs.batched import BatchedEnv
from vitprune.envs.targets import draw_limits

PARALLEL_EPISODES = 128
# An episode is short and only its sum counts, so nothing is discounted.
HYPERPARAMS = {"gamma": 1.0, "gae_lambda": 0.9, "learning_rate": 2e-3, "n_epochs": 2, "ent_coef": 0.03}
OWN_TARGET_SHARE = 0.2
# Each phase is PPO's steps and then self-imitation. The last rehearsal is the long one, and has no doubt.
PHASES = 5
REHEARSED_TARGETS, LAST_REHEARSED_TARGETS = 1_024, 4_096
TIMESTEPS_PER_REHEARSAL, TIMESTEPS_PER_LAST_REHEARSAL = 800, 100
DOUBT = 0.15
# A trained policy is too sure of itself to explore a predictor that has changed.
SOFTENING = 0.1

Draw = Callable[[int], Floats]


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    """Proposes the best plans of all the episodes played, the trained policy's own among them."""
    shortlist = Shortlist("ppo", problem, options, progress)
    draw = partial(_limits, shortlist.problem, options.whole_front, np.random.default_rng(options.seed))
    if options.policy and not options.timesteps:
        torch.manual_seed(options.seed)
        network: BasePolicy = restored(options.policy)
        policy = options.policy
    else:
        network = _train(shortlist, draw, options, progress)
        policy = stored(network)
    for deterministic in (True, False):
        shortlist.add(roll_out(network, shortlist.problem, draw(4 * PARALLEL_EPISODES), deterministic))
    return shortlist.proposals(policy)


def _train(shortlist: Shortlist, draw: Draw, options: SearchOptions, progress: Progress) -> GuardedPolicy:
    problem, phases = shortlist.problem, PHASES if options.whole_front else 1
    env = CentredRewards(BatchedEnv(problem, PARALLEL_EPISODES, shortlist.add, draw))
    sizes = {"n_steps": problem.sites, "batch_size": problem.sites * PARALLEL_EPISODES // 4}
    agent = PPO(
        GuardedPolicy, env, seed=options.seed, device="cpu", **{**HYPERPARAMS, **sizes, **options.hyperparams}
    )
    agent.set_logger(curves(progress))
    network = agent.policy
    assert isinstance(network, GuardedPolicy)
    if options.policy:
        network.load_state_dict(restored(options.policy).state_dict())
        for parameter in network.action_net.parameters():
            parameter.data *= SOFTENING

    def rehearse(targets: int, timesteps_per_step: int, doubt: float) -> None:
        steps = options.timesteps // timesteps_per_step
        imitate(network, problem, shortlist.champions, draw(targets), steps, doubt, options.deadline)

    with progress.task("Searching with PPO", options.timesteps) as advance:
        for left in range(phases, 0, -1):
            watch = Watch(advance, options.deadline.share(1 / (left + phases // 2)))
            agent.learn((options.timesteps - agent.num_timesteps) // left, watch, reset_num_timesteps=False)
            if left > 1:
                rehearse(REHEARSED_TARGETS, TIMESTEPS_PER_REHEARSAL, DOUBT)
        if options.whole_front:
            rehearse(LAST_REHEARSED_TARGETS, TIMESTEPS_PER_LAST_REHEARSAL, 0.0)
    return network


def _limits(problem: Problem, whole_front: bool, rng: np.random.Generator, count: int) -> Floats:
    limits = draw_limits(problem, rng, count)
    if problem.target != Target():
        limits[: round(OWN_TARGET_SHARE * count) if whole_front else count] = problem.target.limits()
    return limits


def check_hyperparams(hyperparams: Mapping[str, Any]) -> None:
    """Trains for a moment on a toy task, since PPO notices most bad values only then."""
    try:
        with warnings.catch_warnings(action="ignore"):
            settings = {"n_steps": 8, "batch_size": 8, **hyperparams}
            agent = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu", **settings)
            agent.set_logger(Logger(None, []))
            agent.learn(1)
    except (TypeError, ValueError, AssertionError, RuntimeError) as error:
        raise InputError(f"PPO refuses --hyperparams {dict(hyperparams)}: {first_line(error)}.") from error
