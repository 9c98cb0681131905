"""Greedy search: the change that loses the least for what it saves comes next."""

from dataclasses import replace

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.core.plan import Plan
from vitprune.core.target import Target
from vitprune.predictor.descent import descend, polish
from vitprune.predictor.problem import Problem


class Greedy(Searcher):
    """Descends from the uncut model at each precision, and then takes any single change that gains."""

    def search(self) -> None:
        problem, units = self.problem, self.problem.units
        for start in units.starts:
            path = np.array(list(descend(problem, start)))
            best = int(problem.predict(path).objective.argmax())
            # The last step may overshoot, so the plans beside the one before it are candidates too.
            near = np.vstack([units.neighbours(row) for row in path[max(best - 1, 0) : best + 1]])
            polished = polish(problem, near[problem.predict(near).objective.argmax()])
            self.add(np.vstack([near, units.neighbours(polished)]))
        if self.traces_front:
            self.add(np.array(list(descend(replace(problem, target=Target()), units.dense))))


def greedy_plan(problem: Problem) -> Plan:
    return Greedy("greedy").propose(problem)[0]
