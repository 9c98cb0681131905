"""Optuna's tree-structured Parzen estimator, with the target as a constraint."""

import numpy as np
import optuna

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.core.plan import Masks, Plan
from vitprune.core.problem import Problem, value
from vitprune.core.progress import Progress


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    shortlist = Shortlist("tpe", problem, options, progress)
    problem = shortlist.problem
    suggest = _suggest_counts if options.lattice else _suggest_sites
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=options.seed))
    for _ in progress.track("Searching with TPE", range(options.trials)):
        trial = study.ask()
        mask = suggest(trial, problem)
        trial.set_constraint("shortfall", float(problem.shortfall(mask)))
        study.tell(trial, float(value(problem.outcome(mask), problem.target.limits())))
        shortlist.add(mask[None])
        if options.deadline.passed:
            break
    return shortlist.proposals()


def _suggest_sites(trial: optuna.Trial, problem: Problem) -> Masks:
    return np.array(
        [trial.suggest_categorical(f"site {site}", (False, True)) for site in range(problem.sites)]
    )


def _suggest_counts(trial: optuna.Trial, problem: Problem) -> Masks:
    depth, budget = problem.costs.depth, problem.target.budget
    if budget is None:
        attention, gelu = trial.suggest_int("attention", 0, depth - 1), trial.suggest_int("gelu", 0, depth)
    else:
        attention = trial.suggest_int("attention", max(0, budget - depth), min(budget, depth - 1))
        gelu = budget - attention
    return Plan(tuple(range(attention)), tuple(range(gelu))).mask(depth)
