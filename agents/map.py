"""BoundaryDPT's own search: MAP enumeration says how many of each kind go, and learned scores say which."""

from dataclasses import replace

import numpy as np

from vitprune.agents.base import Proposals, SearchOptions, Shortlist
from vitprune.core.problem import Problem
from vitprune.core.progress import Progress
from vitprune.envs.lattice import Lattice


def search(problem: Problem, options: SearchOptions, progress: Progress) -> Proposals:
    lattice = options.lattice or learn_lattice(problem)
    shortlist = Shortlist("map", problem, replace(options, lattice=lattice), progress)
    shortlist.add(lattice.points().reshape(-1, problem.sites))
    return shortlist.proposals()


def learn_lattice(problem: Problem) -> Lattice:
    """The lattice as step 2's scores rank it, or as the per-site terms do when there are no weights.

    Latency depends on which sites go, so the counts that the scores are learned for are a first guess.
    """
    guess = Lattice.from_predictor(problem)
    if problem.learn_scores is None:
        return guess
    objective = guess.problem(problem).objective(guess.points())
    attention, gelu = np.unravel_index(objective.argmax(), objective.shape)
    return Lattice(problem.costs, problem.learn_scores(int(attention), int(gelu)))
