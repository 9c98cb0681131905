"""Optuna's tree-structured Parzen estimator, by Bergstra et al., with the target as a constraint."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from vitprune.agents.base import Searcher
from vitprune.core.plan import PRECISIONS, Plan
from vitprune.envs.layer_episodes import play
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Rows, action

# Each parameter's values. A range of more than two is ordered, and any other is categorical.
Space = dict[str, Sequence[int]]
Decode = Callable[[np.ndarray], Rows]


class Tpe(Searcher):
    """For the whole front, a second study has accuracy and speed as its two objectives."""

    def search(self) -> None:
        def for_target(row: Rows) -> tuple[list[float], float]:
            prediction = self.problem.predict(row)
            return [float(prediction.value)], float(prediction.shortfall)

        def for_front(row: Rows) -> tuple[list[float], float]:
            outcome = self.problem.outcome(row)
            return [float(outcome.accuracy), -float(outcome.latency_share)], float(outcome.lacks_attention)

        self._study(1, for_target, "Searching with TPE")
        if self.traces_front:
            self._study(2, for_front, "Tracing TPE's front")

    def _study(self, objectives: int, score: Callable[[Rows], Any], title: str) -> None:
        space, decode = _parameters(self.problem)
        trials = _DistinctTrials(space, objectives, self.seed)
        known = self.evaluated if self.problem.profile.has_sites and self.problem.ranking is None else ()
        for plan in known:
            trials.study.enqueue_trial(dict(zip(space, map(int, self.problem.encode(plan)), strict=True)))
        for _, trial in zip(
            self.progress.track(title, range(self.options.trials + len(known))), trials, strict=False
        ):
            row = decode(np.array([trial.params[name] for name in space]))
            values, shortfall = score(row)
            trial.set_constraint("shortfall", shortfall)
            trials.study.tell(trial, values)
            self.add(row[None])


class _DistinctTrials:
    """Trials without repeats. On a discrete space TPE soon repeats itself; it then gets a neighbour."""

    def __init__(self, space: Space, objectives: int, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(seed=seed)
        self.study = optuna.create_study(directions=["maximize"] * objectives, sampler=sampler)
        self._space, self._rng = space, np.random.default_rng(seed)

    def __iter__(self) -> Iterator[optuna.Trial]:
        tried: set[tuple[int, ...]] = set()
        size = np.prod([float(len(choices)) for choices in self._space.values()])
        while len(tried) < size:
            trial = self.study.ask()
            point = tuple(_suggest(trial, name, choices) for name, choices in self._space.items())
            if point not in tried:
                tried.add(point)
                yield trial
                continue
            self.study.tell(trial, state=TrialState.FAIL)
            while point in tried:
                point = self._neighbour(point)
            self.study.enqueue_trial(dict(zip(self._space, point, strict=True)))

    def _neighbour(self, point: tuple[int, ...]) -> tuple[int, ...]:
        axis = self._rng.integers(len(point))
        choices = list(self._space.values())[axis]
        return (*point[:axis], choices[int(self._rng.integers(len(choices)))], *point[axis + 1 :])


def _suggest(trial: optuna.Trial, name: str, choices: Sequence[int]) -> int:
    if len(choices) == 2 or not isinstance(choices, range):
        return trial.suggest_categorical(name, tuple(choices))
    return trial.suggest_int(name, choices[0], choices[-1])


def _parameters(problem: Problem) -> tuple[Space, Decode]:
    if not problem.profile.has_sites:
        return _layers(problem)
    if problem.ranking is not None:
        return _counts(problem)
    return {f"site {site}": range(2) for site in range(problem.steps)}, lambda values: values.astype(bool)


def _layers(problem: Problem) -> tuple[Space, Decode]:
    """The actions are played through the environment, so that they meet the target as the agents' do."""
    space: Space = {}
    for layer in range(problem.steps):
        levels, precisions = np.divmod(problem.units.options(layer), len(PRECISIONS))
        space |= {f"level {layer}": range(levels.max() + 1), f"bits {layer}": np.unique(precisions).tolist()}
    return space, lambda values: play(problem, action(values[0::2], values[1::2])[None])[0]


def _counts(problem: Problem) -> tuple[Space, Decode]:
    depth, budget = problem.profile.depth, problem.target.budget
    space: Space = {"attention": range(depth), "gelu": range(depth + 1)}
    if budget is not None:
        space = {"attention": range(max(0, budget - depth), min(budget, depth - 1) + 1)}

    def decode(values: np.ndarray) -> Rows:
        gelu = values[1] if budget is None else budget - values[0]
        return Plan(tuple(range(values[0])), tuple(range(gelu))).mask(depth)

    return space, decode
