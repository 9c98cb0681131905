"""Stable-Baselines3's PPO, by Schulman et al."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecEnv

from vitprune.agents.base import EVAL_TAG
from vitprune.agents.imitation import imitate
from vitprune.agents.policy import MaskedPolicy, restored, roll_out, stored
from vitprune.agents.training import Agent
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Floats
from vitprune.core.progress import Progress
from vitprune.core.target import Target
from vitprune.envs.plan_env import looks_ahead
from vitprune.envs.site_episodes import draw_limits
from vitprune.predictor.problem import Problem

# An episode is short and only its sum counts, so nothing is discounted.
HYPERPARAMS = {"gamma": 1.0, "gae_lambda": 0.9, "learning_rate": 2e-3, "n_epochs": 2, "ent_coef": 0.03}
LAYER_HYPERPARAMS = HYPERPARAMS | {"n_epochs": 6, "ent_coef": 0.01}
SITE_ROLL_OUTS, LAYER_ROLL_OUTS = 512, 64
OWN_TARGET_SHARE = 0.2
CURVE_POINTS = 20
# Each phase is PPO's steps and then self-imitation. The last imitation is longer, without label smoothing.
PHASES = 5
IMITATED_TARGETS, LAST_IMITATED_TARGETS = 1_024, 4_096
TIMESTEPS_PER_IMITATION, TIMESTEPS_PER_LAST_IMITATION = 800, 100
LABEL_SMOOTHING = 0.15
# A trained policy has too little entropy to explore a predictor that has changed.
LOGIT_SHRINKAGE = 0.1


class Ppo(Agent):
    """For the whole front, one policy is trained on drawn targets as well as the problem's own."""

    def search(self) -> None:
        options = self.options
        if given := options.policy or (not self.rounds and options.initial_policy):
            torch.manual_seed(self.seed)
            self.network = restored(given)
            self._add_rollouts()
        if not options.policy:
            super().search()
            self._add_rollouts()
        self.policy = self.policy or options.policy or stored(self.network)

    def environment(self) -> VecEnv:
        lookahead = bool(self.network) and looks_ahead(self.network.observation_space)
        return self.batched(self.problem, lookahead, self._drawn_limits if self.traces_front else None)

    def draw_curve(self, best_return: float) -> None:
        """A training has drawn its own curve."""
        if self.options.policy:
            super().draw_curve(best_return)

    def algorithm(self, env: VecEnv) -> PPO:
        untrained = MaskedPolicy if self._has_sites else "MlpPolicy"
        settings: dict[str, Any] = {
            "policy": type(self.network) if self.network else untrained,
            "n_steps": self.problem.steps,
            "batch_size": self.problem.steps * env.num_envs // 4,
            **default_hyperparams(self._has_sites),
        }
        return PPO(env=env, seed=self.seed, device="cpu", **{**settings, **self.options.hyperparams})

    def train(self, agent: BaseAlgorithm, timesteps: int, advance: Callable[[int], object]) -> None:
        def imitation(targets: int, timesteps_per_step: int, smoothing: float) -> None:
            limits, steps = self._drawn_limits(targets), self.options.timesteps // timesteps_per_step
            imitate(self.network, self.problem, self.pareto, limits, steps, smoothing)

        if self.rounds and self._has_sites:
            for parameter in self.network.action_net.parameters():
                parameter.data *= LOGIT_SHRINKAGE
        phases = PHASES if self.traces_front else 1
        draws_curve = self.options.draws_curve and not self.rounds
        curves = [EvaluationCurve(self.problem, timesteps, self.progress)] if draws_curve else []
        for left in range(phases, 0, -1):
            steps = (timesteps - agent.num_timesteps) // left
            self.learn(agent, steps, advance, curves)
            if left > 1:
                imitation(IMITATED_TARGETS, TIMESTEPS_PER_IMITATION, LABEL_SMOOTHING)
        if self.traces_front:
            imitation(LAST_IMITATED_TARGETS, TIMESTEPS_PER_LAST_IMITATION, 0.0)
        for curve in curves:
            curve.record()

    def _add_rollouts(self) -> None:
        count = SITE_ROLL_OUTS if self._has_sites else LAYER_ROLL_OUTS
        for deterministic in (True, False):
            limits = self._drawn_limits(count) if self.traces_front else None
            # Deterministic episodes toward one target are all the same.
            episodes = 1 if deterministic and limits is None else count
            self.add(roll_out(self.network, self.problem, episodes, limits, deterministic))

    @property
    def _has_sites(self) -> bool:
        return bool(self.problem.profile.has_sites)

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.options.seed)

    def _drawn_limits(self, count: int) -> Floats:
        """Returns the limits of so many episodes, of which a share have the problem's own target."""
        limits = draw_limits(self.problem, self._rng, count)
        if self.problem.target != Target():
            limits[: round(OWN_TARGET_SHARE * count)] = self.problem.target.limits()
        return limits


class EvaluationCurve(BaseCallback):
    """Draws the predicted return of one deterministic episode, at about `CURVE_POINTS` moments."""

    def __init__(self, problem: Problem, timesteps: int, progress: Progress) -> None:
        super().__init__()
        self._problem, self._progress = problem, progress
        self._interval, self._due = timesteps // CURVE_POINTS, 0

    def record(self) -> None:
        rows, step = roll_out(self.model.policy, self._problem, 1), self.model.num_timesteps
        self._progress.scalar(EVAL_TAG, float(self._problem.predict(rows).objective[0]), step)
        self._due = step + self._interval

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self._due:
            self.record()

    def _on_step(self) -> bool:
        return True


def default_hyperparams(has_sites: bool) -> dict[str, float]:
    return HYPERPARAMS if has_sites else LAYER_HYPERPARAMS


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
