"""Optuna's tree-structured Parzen estimator, with the target as a constraint."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.core.plan import Masks, Plan
from vitprune.core.problem import Problem, value
from vitprune.core.progress import Progress

Params = dict[str, Any]
Space = dict[str, range]


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    """For the whole front, a second study has accuracy and speed as its two objectives."""
    shortlist = Shortlist("tpe", problem, options, progress)
    problem = shortlist.problem
    space, as_mask = _counts(problem) if options.lattice else _sites(problem)

    def study(objectives: int, judge: Callable[[Masks], tuple[list[float], float]], title: str) -> None:
        trials = _DistinctTrials(space, objectives, options.seed)
        if not options.lattice:
            for mask in shortlist.evaluated:
                trials.study.enqueue_trial(dict(zip(space, mask.astype(int).tolist(), strict=True)))
        count = options.trials + len(shortlist.evaluated)
        for _, trial in zip(progress.track(title, range(count)), trials, strict=False):
            mask = as_mask(trial.params)
            values, shortfall = judge(mask)
            trial.set_constraint("shortfall", shortfall)
            trials.study.tell(trial, values)
            shortlist.add(mask[None])
            if options.deadline.passed:
                break

    def for_target(mask: Masks) -> tuple[list[float], float]:
        return [float(value(problem.outcome(mask), problem.target.limits()))], float(problem.shortfall(mask))

    def for_front(mask: Masks) -> tuple[list[float], float]:
        outcome = problem.outcome(mask)
        return [float(outcome.accuracy), -float(outcome.latency_share)], float(outcome.blind)

    study(1, for_target, "Searching with TPE")
    if options.whole_front:
        study(2, for_front, "Tracing TPE's front")
    return shortlist.proposals()


class _DistinctTrials:
    """On a discrete space TPE soon repeats itself. A repeat gives way to an untried point near it."""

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
        return (*point[:axis], choices[self._rng.integers(len(choices))], *point[axis + 1 :])


def _suggest(trial: optuna.Trial, name: str, choices: range) -> int:
    if len(choices) == 2:
        return trial.suggest_categorical(name, tuple(choices))
    return trial.suggest_int(name, choices[0], choices[-1])


def _sites(problem: Problem) -> tuple[Space, Callable[[Params], Masks]]:
    names = [f"{kind} {block}" for block, kind in product(range(problem.costs.depth), ("attention", "gelu"))]
    return dict.fromkeys(names, range(2)), lambda params: np.array([params[name] for name in names], bool)


def _counts(problem: Problem) -> tuple[Space, Callable[[Params], Masks]]:
    depth, budget = problem.costs.depth, problem.target.budget
    space = {"attention": range(depth), "gelu": range(depth + 1)}
    if budget is not None:
        space = {"attention": range(max(0, budget - depth), min(budget, depth - 1) + 1)}

    def as_mask(params: Params) -> Masks:
        gelu = params["gelu"] if budget is None else budget - params["attention"]
        return Plan(tuple(range(params["attention"])), tuple(range(gelu))).mask(depth)

    return space, as_mask
