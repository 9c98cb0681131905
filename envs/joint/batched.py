"""JointCompress-v0 as a Stable-Baselines3 `VecEnv`."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from vitprune.envs.batched import RowsEnv
from vitprune.envs.dynamics import Observations
from vitprune.envs.joint.dynamics import Episodes, observation_space
from vitprune.predictor.joint.problem import JointProblem
from vitprune.predictor.joint.space import ACTIONS, Choices


class BatchedJointEnv(RowsEnv):
    """`problem` is asked before each round of episodes, and `on_plans` is told after it.

    With `decode`, an action is one number from 0 to 1, which that turns into the environment's own.
    """

    def __init__(
        self,
        problem: Callable[[], JointProblem],
        count: int,
        on_plans: Callable[[Choices], object],
        decode: Callable[[np.ndarray], Choices] | None = None,
    ) -> None:
        self._problem, self._on_plans, self._decode = problem, on_plans, decode
        actions = gymnasium.spaces.Box(0, 1) if decode else gymnasium.spaces.Discrete(ACTIONS)
        super().__init__(count, observation_space(), actions)

    def reset(self) -> Observations:
        self._episodes = Episodes(self._problem(), self.num_envs)
        return self._episodes.observe()

    def step_wait(self) -> VecEnvStepReturn:
        episodes = self._episodes
        rewards = episodes.step(self._decode(self._actions[:, 0]) if self._decode else self._actions)
        observations = episodes.observe()
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        if episodes.done:
            for info, last, shortfall in zip(infos, observations, episodes.outcome.shortfall, strict=True):
                info.update(terminal_observation=last, is_success=bool(shortfall == 0))
            self._on_plans(episodes.choices)
            observations = self.reset()
        return observations, rewards.astype(np.float32), np.full(self.num_envs, episodes.done), infos
