"""The adapter through which Stable-Baselines3 takes a vector environment."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from vitprune.core.errors import InputError
from vitprune.envs.episodes import Observations
from vitprune.envs.vector import PlanVectorEnv
from vitprune.predictor.units import Rows


class Sb3VecEnv(VecEnv):
    """A Stable-Baselines3 `VecEnv` that steps all the episodes of `gymnasium.make_vec` in one operation.

    Args:
        env: The vector form of one of vitprune's environments.
        on_plans: Gets the episodes' rows whenever they end.
        decode: Turns continuous actions, from 0 to 1, into the environment's own.
    """

    render_mode = None

    def __init__(
        self,
        env: gymnasium.vector.VectorEnv[Any, Any, Any],
        on_plans: Callable[[Rows], object] = lambda rows: None,
        decode: Callable[[np.ndarray], Rows] | None = None,
    ) -> None:
        if not isinstance(env, PlanVectorEnv):
            raise InputError(
                "Sb3VecEnv takes what gymnasium.make_vec gives for one of vitprune's IDs, unwrapped."
            )
        self.env, self._on_plans, self._decode = env, on_plans, decode
        actions = gymnasium.spaces.Box(0, 1) if decode else env.single_action_space
        super().__init__(env.num_envs, env.single_observation_space, actions)

    def reset(self) -> Observations:
        observations = self.env.reset(seed=self._seeds[0], options=self._options[0])[0]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        actions = self._decode(self._actions[:, 0]) if self._decode else self._actions
        observations, rewards, dones, _, columns = self.env.step(actions)
        names = [name for name in columns if not name.startswith("_")]
        infos = [{name: columns[name][index] for name in names} for index in range(self.num_envs)]
        if dones.any():
            for info, last in zip(infos, observations, strict=True):
                info["terminal_observation"] = last
            self._on_plans(self.env.episodes.rows)
            observations = self.reset()
        return observations, rewards.astype(np.float32), dones, infos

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
