"""Either environment as a Stable-Baselines3 `VecEnv` that steps its episodes in one array operation."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from vitprune.core.plan import Floats
from vitprune.envs.base import Episodes, Observations
from vitprune.envs.layer_dynamics import LayerEpisodes
from vitprune.envs.layer_lookahead import LayerLookaheadEpisodes
from vitprune.envs.site_dynamics import SiteEpisodes
from vitprune.envs.site_lookahead import SiteLookaheadEpisodes
from vitprune.predictor.base import Problem, Rows
from vitprune.predictor.sites.problem import SiteProblem


def dynamics_of(problem: Problem, observations: gymnasium.Space | None = None) -> type[Episodes]:
    """Those of its -v0 environment, unless a policy's `observations` are those of -v1."""
    if isinstance(problem, SiteProblem):
        return SiteLookaheadEpisodes if looks_ahead(observations) else SiteEpisodes
    return LayerLookaheadEpisodes if looks_ahead(observations) else LayerEpisodes


def looks_ahead(observations: gymnasium.Space | None) -> bool:
    return any(observations == each.spaces()[0] for each in (SiteLookaheadEpisodes, LayerLookaheadEpisodes))


class BatchedEnv(VecEnv):
    """Episodes as the rows of one array. There are no separate environments, so it answers for each.

    Args:
        on_plans: Gets the plans whenever the episodes end.
        draw: Gives the limits of that many new episodes. Without it, each has the problem's target.
        decode: Turns continuous actions, from 0 to 1, into the environment's own.
        observations: The observation space of a policy that is to go on training.
    """

    render_mode = None

    def __init__(
        self,
        problem: Problem,
        count: int,
        on_plans: Callable[[Rows], object] = lambda rows: None,
        draw: Callable[[int], Floats | None] = lambda count: None,
        decode: Callable[[np.ndarray], Rows] | None = None,
        observations: gymnasium.Space | None = None,
    ) -> None:
        self.episodes = dynamics_of(problem, observations)(problem)
        self._on_plans, self._draw, self._decode = on_plans, draw, decode
        observations, actions = self.episodes.spaces()
        super().__init__(count, observations, gymnasium.spaces.Box(0, 1) if decode else actions)

    def reset(self) -> Observations:
        return self.episodes.reset(self.num_envs, self._draw(self.num_envs))

    def step_wait(self) -> VecEnvStepReturn:
        episodes = self.episodes
        observations, rewards = episodes.step(
            self._decode(self._actions[:, 0]) if self._decode else self._actions
        )
        dones = np.full(self.num_envs, episodes.done)
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        if episodes.done:
            for info, last, success in zip(infos, observations, episodes.is_success, strict=True):
                info.update(terminal_observation=last, is_success=bool(success))
            self._on_plans(episodes.rows)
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
