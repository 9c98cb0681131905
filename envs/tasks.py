"""The distribution of problems that an environment draws from at each `reset`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.predictor.generator import generate, generated_profile
from vitprune.predictor.problem import Problem, Reward
from vitprune.store import bundled

GENERATED = "generated"
Source: TypeAlias = str | Path | Profile
Profiles: TypeAlias = Source | Sequence[Source] | Callable[[np.random.Generator], Source] | Problem


class Tasks:
    """The problems that an environment's `profile` argument stands for.

    Attributes:
        has_target: Whether it is one ready `Problem`, which brings its own target, as in a run's search.
    """

    def __init__(self, profiles: Profiles, env: str, reward: Reward = Reward()) -> None:
        self._env, self._reward, self.has_target = env, reward, isinstance(profiles, Problem)
        self._function = profiles if callable(profiles) else None
        sources = [] if self._function else profiles if isinstance(profiles, list | tuple) else [profiles]
        # A user's own file of such a name comes first.
        is_name = isinstance(profiles, str) and not bundled.stored_path(profiles).is_file()
        self._generates = is_name and profiles == GENERATED
        if is_name:
            sources = bundled.splits(env).get("training" if self._generates else str(profiles), sources)
        self._problems = list(map(self._fit, sources))
        if not (self._problems or self._function):
            raise InputError("The list of profiles is empty. Name one at least.")

    def draw(self, rng: np.random.Generator) -> Problem:
        if self._function:
            return self._fit(self._function(rng))
        if self._generates:
            return generate(self._problems, rng)
        return self._problems[int(rng.integers(len(self._problems)))]

    def profile_of(self, problem: Problem) -> Profile:
        return generated_profile(problem) if self._generates else problem.profile

    def _fit(self, source: object) -> Problem:
        if isinstance(source, Problem):
            return source
        if not isinstance(source, str | Path | Profile):
            raise InputError(f"A profile is a path, a name or a Profile, not {type(source).__name__}.")
        return Problem.of(bundled.open_profile(source, self._env), reward=self._reward)
