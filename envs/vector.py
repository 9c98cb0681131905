"""The environments as `gymnasium.make_vec` gives them: all episodes step in one array operation."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from gymnasium.utils.seeding import np_random
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats
from vitprune.core.profile import Profile
from vitprune.envs.episodes import Episodes, Observations
from vitprune.envs.joint_compress import JointCompressEnv
from vitprune.envs.measured import MeasuredPlansEnv
from vitprune.envs.plan_env import PlanEnv
from vitprune.envs.vit_prune import ViTPruneEnv


class PlanVectorEnv(VectorEnv[Any, Any, Any]):
    """The equal of `SyncVectorEnv` over `single_class`. Episodes end together; the next step resets them.

    Among several profiles, each reset draws one for all the episodes.

    Attributes:
        draw_limits: A function that gives so many episodes' `Target.limits`, in place of their targets.
    """

    metadata = PlanEnv.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
    single_class: ClassVar[type[PlanEnv]]

    def __init__(self, num_envs: int = 1, **arguments: Any) -> None:
        self._single = self.single_class(**arguments)
        self.num_envs, self.render_mode = num_envs, self._single.render_mode
        self.draw_limits: Callable[[int], Floats] | None = None
        self._generators = [np_random()[0] for _ in range(num_envs)]
        self.single_observation_space, self.single_action_space = self.episodes.spaces()
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)

    @property
    def profile(self) -> Profile:
        """The profile that the last `reset` drew."""
        return self._single.profile

    @property
    def episodes(self) -> Episodes:
        return self._single.episodes

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise InputError('These episodes reset together. For reset_mask, use vectorization_mode="sync".')
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs)
            self._generators = [np_random(each)[0] for each in seeds]
        if self.draw_limits:
            return self.episodes.reset(self.num_envs, self.draw_limits(self.num_envs)), {}
        observations, targets = self._single.start(self._generators, options)
        return observations, self._for_all({"target": np.array(targets)})

    def step(self, actions: Any) -> tuple[Observations, Any, Any, Any, dict[str, Any]]:
        never = np.zeros(self.num_envs, dtype=bool)
        if self.episodes.done:
            observations, infos = self.reset()
            return observations, np.zeros(self.num_envs), never, never.copy(), infos
        observations, rewards = self.episodes.step(self.episodes.checked_actions(actions, self.num_envs))
        infos = self._for_all(self.episodes.final_info()) if self.episodes.done else {}
        return observations, rewards, never | self.episodes.done, never, infos

    def render(self) -> tuple[Any, ...] | None:
        mode = self.render_mode
        return tuple(self.episodes.render(index, mode) for index in range(self.num_envs)) if mode else None

    def _for_all(self, columns: dict[str, np.ndarray]) -> dict[str, Any]:
        return columns | {f"_{key}": np.ones(self.num_envs, dtype=bool) for key in columns}


class ViTPruneVectorEnv(PlanVectorEnv):
    """The vector form of ViTPrune-v0."""

    single_class = ViTPruneEnv


class JointCompressVectorEnv(PlanVectorEnv):
    """The vector form of JointCompress-v0."""

    single_class = JointCompressEnv


class MeasuredPlansVectorEnv(PlanVectorEnv):
    """The vector form of the environments with measured rewards."""

    single_class = MeasuredPlansEnv
