"""The searchers of JointCompress-v0 that train no network."""

from collections.abc import Iterator

import numpy as np
import optuna

from vitprune.agents.joint.base import Desk, uniform_plans, widths_alone
from vitprune.core.errors import InputError
from vitprune.core.plan import PRECISIONS
from vitprune.envs.joint.dynamics import play
from vitprune.predictor.joint.problem import JointProblem
from vitprune.predictor.joint.space import ACTIONS, REMOVED, Choices, action

THRESHOLDS = 400
TPE_TRIALS_AT_ONCE = 10


def greedy(desk: Desk) -> Iterator[None]:
    while True:
        desk.add(greedy_plans(desk.problem))
        yield


def greedy_plans(problem: JointProblem) -> Choices:
    """From each precision: the change that harms least for what it saves, then any that gains for free."""
    plans = []
    for choices in np.unique(problem.space.meaning[:, : len(PRECISIONS)].T, axis=0):
        while True:
            steps, now = problem.space.neighbours(choices), problem.outcome(choices)
            after = problem.outcome(steps)
            saved = now.shortfall - after.shortfall
            if now.shortfall > 0:
                # Never ranked by a ratio below 0, which would favour the step that saves the least.
                harm = np.maximum(after.squared_error - now.squared_error, 0) + 1e-12
                worth = np.where(saved > 1e-12, saved / harm, 0)
            else:
                worth = np.where(after.shortfall == 0, after.value - now.value - 1e-12, 0)
            if worth.max() <= 0:
                break
            choices = steps[worth.argmax()]
        plans.append(steps)
    return np.vstack(plans)


def random(desk: Desk) -> Iterator[None]:
    rng = np.random.default_rng(desk.options.seed)
    while True:
        desk.add(
            play(desk.problem, rng.integers(ACTIONS, size=(desk.options.trials, len(desk.problem.space))))
        )
        yield


def tpe(desk: Desk) -> Iterator[None]:
    """Its trials are played through the environment, so that they meet the target as the agents' do."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    while True:
        problem, sampler = desk.problem, optuna.samplers.TPESampler(seed=desk.options.seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        for _ in desk.progress.track("Searching with TPE", range(0, desk.options.trials, TPE_TRIALS_AT_ONCE)):
            trials = [study.ask() for _ in range(TPE_TRIALS_AT_ONCE)]
            plans = play(problem, np.array([_suggest(trial, problem) for trial in trials]))
            for trial, objective in zip(trials, problem.outcome(plans).objective, strict=True):
                study.tell(trial, float(objective))
            desk.add(plans)
            if desk.options.deadline.passed:
                break
        yield


def _suggest(trial: optuna.Trial, problem: JointProblem) -> list[Choices]:
    actions = []
    for layer in range(len(problem.space)):
        levels, precisions = np.divmod(problem.space.options(layer), len(PRECISIONS))
        level = trial.suggest_int(f"level {layer}", 0, int(levels.max()))
        actions.append(
            action(level, trial.suggest_categorical(f"bits {layer}", np.unique(precisions).tolist()))
        )
    return actions


def uniform(desk: Desk) -> Iterator[None]:
    while True:
        desk.add(uniform_plans(widths_alone(desk.problem).space))
        yield


def decore(desk: Desk) -> Iterator[None]:
    """Alwani et al.: each channel's agent learns to keep or drop it, and one threshold prunes them all."""
    if desk.problem.learn_channels is None:
        raise InputError("decore runs the model itself. Give --model and --data.")
    scores, desk.importance = desk.problem.learn_channels(), "decore"
    thresholds = np.quantile(
        np.concatenate([[-np.inf], *scores]), np.linspace(0, 1, THRESHOLDS), method="lower"
    )
    while True:
        space = widths_alone(desk.problem).space
        levels = np.zeros((THRESHOLDS, len(space)), dtype=int)
        for owner, kept, own in zip(space.owners, space.kept, scores, strict=True):
            wanted = (own > thresholds[:, None]).mean(axis=1)
            levels[:, owner] = np.abs(kept[:REMOVED] - wanted[:, None]).argmin(axis=1)
        desk.add(space.legal(action(levels, 0)))
        yield
