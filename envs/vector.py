"""ViTPrune-v0 and -v1 as `gymnasium.make_vec` gives them: all episodes step in one array operation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.utils.seeding import np_random
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.envs import bundled
from vitprune.envs.base import Episodes, Observations, TargetLike
from vitprune.envs.tasks import Profiles
from vitprune.envs.vit_prune import ViTPruneEnv, ViTPruneLookaheadEnv

__all__ = ["ViTPruneLookaheadVectorEnv", "ViTPruneVectorEnv"]


class ViTPruneVectorEnv(VectorEnv[Any, Any, Any]):
    """The equal of `SyncVectorEnv` over `ViTPruneEnv`. Episodes end together; the next step resets them.

    Among several profiles, each reset draws one for all the episodes.
    """

    metadata = ViTPruneEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_class = ViTPruneEnv

    def __init__(
        self,
        num_envs: int = 1,
        profile: Profiles[Profile] = bundled.DEFAULT,
        target: TargetLike = None,
        render_mode: str | None = None,
    ) -> None:
        self.num_envs, self.render_mode = num_envs, render_mode
        self._single = self.single_class(profile, target, render_mode)
        self._generators = [np_random()[0] for _ in range(num_envs)]
        self.single_observation_space, self.single_action_space = self._episodes.spaces()
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    @property
    def profile(self) -> Profile:
        """The profile that the last `reset` drew."""
        return self._single.profile

    @property
    def _episodes(self) -> Episodes:
        return self._single.episodes

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise InputError('These episodes reset together. For reset_mask, use vectorization_mode="sync".')
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs)
            self._generators = [np_random(each)[0] for each in seeds]
        self._single.draw_profile(self._generators[0])
        targets = [self._single.start_target(options, rng) for rng in self._generators]
        observations = self._episodes.reset(self.num_envs, np.array([target.limits() for target in targets]))
        return observations, self._for_all({"target": np.array(targets)})

    def step(self, actions: Any) -> tuple[Observations, Any, Any, Any, dict[str, Any]]:
        never = np.zeros(self.num_envs, dtype=bool)
        if self._episodes.done:
            observations, infos = self.reset()
            return observations, np.zeros(self.num_envs), never, never.copy(), infos
        observations, rewards = self._episodes.step(self._episodes.checked_actions(actions, self.num_envs))
        infos = self._for_all(self._episodes.final_info()) if self._episodes.done else {}
        return observations, rewards, never | self._episodes.done, never, infos

    def render(self) -> tuple[Any, ...] | None:
        mode = self.render_mode
        return tuple(self._episodes.render(index, mode) for index in range(self.num_envs)) if mode else None

    def _for_all(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        return columns | {f"_{key}": np.ones(self.num_envs, dtype=bool) for key in columns}


class ViTPruneLookaheadVectorEnv(ViTPruneVectorEnv):
    """The same over `ViTPruneLookaheadEnv`."""

    single_class = ViTPruneLookaheadEnv
