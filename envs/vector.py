"""ViTPrune-v0 as `gymnasium.make_vec` gives it: all episodes step in one array operation."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.utils.seeding import np_random
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.core.target import Target
from vitprune.envs import bundled
from vitprune.envs.drawing import check_render_mode, draw
from vitprune.envs.dynamics import Episodes, Observations, observation_space
from vitprune.envs.targets import as_target, start_target
from vitprune.envs.vit_prune import ViTPruneEnv
from vitprune.predictor.fit import build_problem

__all__ = ["ViTPruneVectorEnv"]


class ViTPruneVectorEnv(VectorEnv[Any, Any, Any]):
    """Equals `SyncVectorEnv` over `ViTPruneEnv`. All episodes end together, and the next step resets them."""

    metadata = ViTPruneEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        profile: str | Path | Profile = bundled.DEFAULT,
        target: Target | Mapping[str, Any] | None = None,
        render_mode: str | None = None,
    ) -> None:
        check_render_mode(render_mode)
        self.num_envs, self.render_mode = num_envs, render_mode
        self._episodes = Episodes(build_problem(bundled.open_profile(profile), as_target(target)))
        self._generators = [np_random()[0] for _ in range(num_envs)]
        self.single_action_space, self.single_observation_space = spaces.Discrete(2), observation_space()
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise InputError('These episodes reset together. For reset_mask, use vectorization_mode="sync".')
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs)
            self._generators = [np_random(each)[0] for each in seeds]
        targets = [start_target(self._episodes.problem, options, rng) for rng in self._generators]
        observations = self._episodes.reset(np.array([target.limits() for target in targets]))
        return observations, self._for_all({"target": np.array(targets)})

    def step(self, actions: Any) -> tuple[Observations, Any, Any, Any, dict[str, Any]]:
        never = np.zeros(self.num_envs, dtype=bool)
        if self._episodes.done:
            observations, infos = self.reset()
            return observations, np.zeros(self.num_envs), never, never.copy(), infos
        observations, rewards = self._episodes.step(np.asarray(actions))
        infos = self._for_all(self._episodes.ends()) if self._episodes.done else {}
        return observations, rewards, never | self._episodes.done, never, infos

    def render(self) -> tuple[Any, ...] | None:
        mode = self.render_mode
        return tuple(draw(self._episodes, index, mode) for index in range(self.num_envs)) if mode else None

    def _for_all(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        return columns | {f"_{key}": np.ones(self.num_envs, dtype=bool) for key in columns}
