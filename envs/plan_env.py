"""The Gymnasium environment that both tasks are, apart from their episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import gymnasium
import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.core.target import Target
from vitprune.envs.episodes import Episodes, Observations
from vitprune.envs.layer_episodes import LayerEpisodes
from vitprune.envs.layer_lookahead import LayerLookaheadEpisodes
from vitprune.envs.site_episodes import SiteEpisodes
from vitprune.envs.site_lookahead import SiteLookaheadEpisodes
from vitprune.envs.tasks import Tasks
from vitprune.predictor.problem import Problem

TargetLike = Target | Mapping[str, Any] | None
RENDER_MODES = ["ansi", "rgb_array"]
# By whether the units are sites, and whether the observation looks ahead.
EPISODES: dict[tuple[bool, bool], type[Episodes]] = {
    (True, False): SiteEpisodes,
    (True, True): SiteLookaheadEpisodes,
    (False, False): LayerEpisodes,
    (False, True): LayerLookaheadEpisodes,
}


def looks_ahead(observations: gymnasium.Space[Any]) -> bool:
    """Tells whether an observation space is that of an environment with `lookahead`."""
    return any(observations == kind.spaces()[0] for (_, lookahead), kind in EPISODES.items() if lookahead)


class PlanEnv(gymnasium.Env[Observations, np.int64]):
    """An environment whose episode builds one plan, and runs no model.

    Attributes:
        episodes: The episode that is running.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": RENDER_MODES, "render_fps": 4}  # type: ignore[misc]
    episodes: Episodes
    _top_speedup: float | None

    def __init__(self, tasks: Tasks, target: TargetLike, render_mode: str | None, lookahead: bool) -> None:
        if render_mode not in (None, *RENDER_MODES):
            raise InputError(f"render_mode is None, {' or '.join(RENDER_MODES)}, not {render_mode!r}.")
        self.render_mode, self._tasks, self._lookahead = render_mode, tasks, bool(lookahead)
        self._start_task(tasks.draw(np.random.default_rng(0)))
        self.observation_space, self.action_space = self.episodes.spaces()
        self._target = self.episodes.problem.target if tasks.has_target else self._parse_target(target)
        self._is_running = False

    @property
    def profile(self) -> Profile:
        """The profile that the last `reset` drew."""
        return self._tasks.profile_of(self._targetless.problem)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observations, dict[str, Any]]:
        super().reset(seed=seed)
        observations, (target,) = self.start([self.np_random], options)
        self._is_running = True
        return observations[0], {"target": target}

    def start(
        self, generators: Sequence[np.random.Generator], options: Mapping[str, Any] | None
    ) -> tuple[Observations, list[Target]]:
        """Draws a task, and starts an episode for each generator. Returns their observations and targets.

        The target is that of the options, or else the constructor's, or else a drawn speed-up.
        """
        if (problem := self._tasks.draw(generators[0])) is not self._targetless.problem:
            self._start_task(problem)
            self._warn_if_unreachable(self._target)
        given = self._parse_target(options.get("target", options)) if options else self._target
        if given is None and problem.reward.reward == "target":
            self._top_speedup = self._top_speedup or self._targetless.working_speedup()
        top = self._top_speedup if given is None else None
        targets = [Target(rng.uniform(1, top)) if top else given or Target() for rng in generators]
        self.episodes = self.episodes.toward(targets[0])
        return self.episodes.reset(len(targets), np.array([each.limits() for each in targets])), targets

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

    def _episodes_of(self, problem: Problem) -> Episodes:
        return EPISODES[problem.profile.has_sites, self._lookahead](problem)

    def _start_task(self, problem: Problem) -> None:
        self.episodes = self._targetless = self._episodes_of(problem)
        self._top_speedup = None

    def _parse_target(self, target: TargetLike) -> Target | None:
        if target is None:
            return None
        names = self.episodes.limit_names
        error = InputError(f"This environment's target gives numbers for {', '.join(names)}, not {target!r}.")
        try:
            target = target if isinstance(target, Target) else Target(**target)
        except TypeError:
            raise error from None
        if any(limit is not None and name not in names for name, limit in asdict(target).items()):
            raise error
        self._warn_if_unreachable(target)
        return None if target == Target() and self._targetless.problem.profile.has_sites else target

    def _warn_if_unreachable(self, target: Target | None) -> None:
        wanted = target and target.speedup
        if wanted and wanted > max(greatest := self._targetless.problem.greatest_speedup, 1):
            gymnasium.logger.warn(
                f"No plan reaches {wanted:g}x; the fastest is predicted at {greatest:.2f}x."
            )
