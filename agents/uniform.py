"""Uniform pruning: the same share of every group of channels."""

from dataclasses import replace

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.core.config import JOINT_ENV
from vitprune.core.layout import REMOVED
from vitprune.predictor.problem import Problem
from vitprune.predictor.units import Rows, action


class Uniform(Searcher):
    environments = (JOINT_ENV,)

    def search(self) -> None:
        self.add(_uniform_plans(widths_alone(self.problem)))


def widths_alone(problem: Problem) -> Problem:
    """The problem of a method that only prunes, with plain int8 on top where that helps."""
    forms = (replace(problem, units=problem.units.restricted(["width"], each)) for each in (None, "int8"))
    return max(forms, key=lambda form: float(form.predict(_uniform_plans(form)).objective.max()))


def _uniform_plans(problem: Problem) -> Rows:
    return problem.units.effective[:, action(np.arange(REMOVED), 0)].T
