"""Random search: sites go in a random order, and each order stops where it is predicted to be best."""

import numpy as np

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.core.problem import Problem
from vitprune.core.progress import Progress


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    shortlist = Shortlist("random", problem, options, progress)
    turns = np.random.default_rng(options.seed).random((options.trials, problem.sites)).argsort(axis=1)
    for removed in range(problem.sites):
        shortlist.add(turns < removed)
    return shortlist.proposals()
