"""The contract that both environments share, and the interface of their dynamics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, ClassVar

import gymnasium
import numpy as np
from numpy.typing import NDArray

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats, Masks
from vitprune.core.target import Target
from vitprune.envs.tasks import DrawTask
from vitprune.predictor.base import Rows

Observations = NDArray[np.float32]
TargetLike = Target | Mapping[str, Any] | None

OBSERVATION_BOUND = 5.0
RENDER_MODES = ["ansi", "rgb_array"]


class Episodes(ABC):
    """An environment's dynamics, for any number of episodes in lockstep.

    Attributes:
        rows: Each episode's plan so far, with the steps still to come left dense.
        position: The number of steps taken.
        is_success: Whether each finished episode meets its target.
    """

    action_count: ClassVar[int]
    observation_size: ClassVar[int]
    limit_names: ClassVar[tuple[str, ...]]

    problem: Any
    rows: Rows
    position: int
    is_success: Masks

    @abstractmethod
    def __init__(self, problem: Any) -> None: ...

    @abstractmethod
    def reset(self, count: int, limits: Floats | None = None) -> Observations:
        """Starts episodes toward the problem's target or, in ViTPrune-v0, toward rows of `Target.limits`."""

    @abstractmethod
    def step(self, actions: np.ndarray) -> tuple[Observations, Floats]: ...

    @abstractmethod
    def draw_target(self, rng: np.random.Generator) -> Target:
        """A random target, for an episode that was given none."""

    @abstractmethod
    def render(self, index: int, mode: str) -> str | NDArray[np.uint8]: ...

    @classmethod
    def spaces(cls) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        """The observation space and the action space."""
        box = gymnasium.spaces.Box(-OBSERVATION_BOUND, OBSERVATION_BOUND, (cls.observation_size,), np.float32)
        return box, gymnasium.spaces.Discrete(cls.action_count)

    @property
    def done(self) -> bool:
        return self.position == self.problem.steps

    def final_info(self) -> dict[str, np.ndarray]:
        """The last `info` of the episodes, as columns."""
        prediction = self.problem.predict(self.rows)
        return {
            "plan": np.array([self.problem.decode(row) for row in self.rows]),
            "predicted_accuracy": prediction.accuracy,
            "predicted_speedup": prediction.speedup,
            "is_success": self.is_success,
        }

    def checked_actions(self, actions: Any, count: int) -> np.ndarray:
        flat = np.ravel(actions)
        if len(flat) != count or not np.isin(flat, range(self.action_count)).all():
            raise InputError(
                f"An action is a whole number from 0 to {self.action_count - 1}, not {actions!r}."
            )
        return flat.astype(int)


class PlanEnv(gymnasium.Env[Observations, np.int64]):
    """An environment whose episode builds one plan, on predictions alone.

    Attributes:
        profile: The profile that the last `reset` drew.
    """

    metadata = {"render_modes": RENDER_MODES, "render_fps": 4}  # noqa: RUF012
    dynamics: ClassVar[type[Episodes]]

    def __init__(self, draw_task: DrawTask, target: TargetLike, render_mode: str | None) -> None:
        if render_mode not in (None, *RENDER_MODES):
            raise InputError(f"render_mode is None, {' or '.join(RENDER_MODES)}, not {render_mode!r}.")
        self.render_mode = render_mode
        self.observation_space, self.action_space = self.dynamics.spaces()
        self._draw_task = draw_task
        self.profile, problem = draw_task(np.random.default_rng(0))
        self.episodes = self._targetless = self.dynamics(problem)
        self._target = self.parse_target(target)
        self._is_running = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        self.draw_profile(self.np_random)
        target = self.start_target(options, self.np_random)
        if target != self.episodes.problem.target:
            self.episodes = self.dynamics(replace(self.episodes.problem, target=target))
        self._is_running = True
        return self.episodes.reset(1)[0], {"target": target}

    def step(self, action: np.int64) -> tuple[Observations, float, bool, bool, dict[str, Any]]:
        if not self._is_running:
            raise gymnasium.error.ResetNeeded("No episode is running. Call reset() before the next step.")
        episodes = self.episodes
        observations, rewards = episodes.step(episodes.checked_actions(action, 1))
        self._is_running = not episodes.done
        info = {key: column.item() for key, column in episodes.final_info().items()} if episodes.done else {}
        return observations[0], float(rewards[0]), episodes.done, False, info

    def render(self) -> Any:
        return self.episodes.render(0, self.render_mode) if self.render_mode else None

    def draw_profile(self, rng: np.random.Generator) -> None:
        self.profile, problem = self._draw_task(rng)
        if problem is not self._targetless.problem:
            self.episodes = self._targetless = self.dynamics(problem)
            self._warn_if_unreachable(self._target)

    def start_target(self, options: Mapping[str, Any] | None, rng: np.random.Generator) -> Target:
        """The target that `reset`'s options name, or else the constructor's, or else a drawn one."""
        target = self.parse_target(options.get("target", options)) if options else self._target
        return target or self._targetless.draw_target(rng)

    def parse_target(self, target: TargetLike) -> Target | None:
        if target is None:
            return None
        names = self.dynamics.limit_names
        error = InputError(f"This environment's target gives numbers for {', '.join(names)}, not {target!r}.")
        try:
            target = target if isinstance(target, Target) else Target(**target)
        except TypeError:
            raise error from None
        if any(limit is not None and name not in names for name, limit in asdict(target).items()):
            raise error
        self._warn_if_unreachable(target)
        return target

    def _warn_if_unreachable(self, target: Target | None) -> None:
        wanted = target and target.speedup
        if wanted and wanted > max(greatest := self._targetless.problem.greatest_speedup, 1):
            gymnasium.logger.warn(
                f"No plan reaches {wanted:g}x; the fastest is predicted at {greatest:.2f}x."
            )
