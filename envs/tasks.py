"""The distribution of profiles that an environment draws from at each `reset`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vitprune.core.errors import InputError
from vitprune.envs import bundled
from vitprune.predictor.base import Problem
from vitprune.predictor.generator import P, generate

GENERATED = "generated"

Profiles: TypeAlias = str | Path | P | Sequence[str | Path | P] | Callable[[np.random.Generator], P]


class Task(NamedTuple):
    profile: Any
    problem: Problem


DrawTask = Callable[[np.random.Generator], Task]


def task_distribution(profiles: Profiles[P], kind: type[P], fit: Callable[[P], Problem]) -> DrawTask:
    """The draw of a task. It has no closure, so that an environment can be pickled."""
    task = partial(_task, kind, fit)
    if callable(profiles):
        return partial(_drawn, task, profiles)
    sources = profiles if isinstance(profiles, list | tuple) else [profiles]
    # A user's own file of such a name comes first.
    if isinstance(profiles, str) and not bundled.stored_path(profiles).is_file():
        splits = bundled.splits(kind)
        if profiles == GENERATED:
            real = [bundled.open_profile(name, kind) for name in splits["training"]]
            return partial(_drawn, task, partial(generate, real))
        sources = splits.get(profiles, sources)
    if not (tasks := list(map(task, sources))):
        raise InputError("The list of profiles is empty. Name one at least.")
    return partial(_one_of, tasks)


def _task(kind: type[P], fit: Callable[[P], Problem], source: object) -> Task:
    if not isinstance(source, str | Path | kind):
        raise InputError(f"A profile is a path, a name or a {kind.__name__}, not {type(source).__name__}.")
    return Task(profile := bundled.open_profile(source, kind), fit(profile))


def _drawn(
    task: Callable[[object], Task], draw: Callable[[np.random.Generator], object], rng: np.random.Generator
) -> Task:
    return task(draw(rng))


def _one_of(tasks: Sequence[Task], rng: np.random.Generator) -> Task:
    return tasks[int(rng.integers(len(tasks)))]
