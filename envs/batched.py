"""ViTPrune-v0 as a Stable-Baselines3 `VecEnv` that steps all its episodes in one array operation."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from vitprune.core.plan import Floats, Masks
from vitprune.core.problem import Problem
from vitprune.envs.dynamics import Episodes, Observations, observation_space


class RowsEnv(VecEnv):
    """Its episodes are rows of one array and not separate environments, so it answers for each."""

    render_mode = None

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self, attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        result = getattr(self, method_name)(*args, **kwargs)
        return [result for _ in self._get_indices(indices)]

    def env_is_wrapped(
        self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None
    ) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class BatchedEnv(RowsEnv):
    """`on_plans` is handed the plans whenever the episodes end.

    `draw` gives the limits of that many new episodes. Without it, each has the problem's target.
    """

    def __init__(
        self,
        problem: Problem,
        count: int,
        on_plans: Callable[[Masks], object] = lambda masks: None,
        draw: Callable[[int], Floats] | None = None,
    ):
        self.episodes = Episodes(problem)
        self._draw = draw or (lambda count: np.tile(problem.target.limits(), (count, 1)))
        self._on_plans = on_plans
        super().__init__(count, observation_space(), gymnasium.spaces.Discrete(2))

    def reset(self) -> Observations:
        return self.episodes.reset(self._draw(self.num_envs))

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards = self.episodes.step(self._actions)
        dones = np.full(self.num_envs, self.episodes.done)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        if self.episodes.done:
            for info, last, success in zip(infos, observations, self.episodes.on_course, strict=True):
                info.update(terminal_observation=last, is_success=bool(success))
            self._on_plans(self.episodes.masks)
            observations = self.reset()
        return observations, rewards.astype(np.float32), dones, infos
