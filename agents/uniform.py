"""Uniform pruning: the same share of every group of channels."""

from dataclasses import replace

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.predictor.layers.actions import REMOVED, Choices, action
from vitprune.predictor.layers.problem import LayerProblem


class Uniform(Searcher):
    problem_type = LayerProblem

    def search(self) -> None:
        self.add(_uniform_plans(widths_alone(self.problem)))


def widths_alone(problem: LayerProblem) -> LayerProblem:
    """The problem of a method that only prunes, with plain int8 on top where that helps."""
    forms = (replace(problem, actions=problem.actions.restricted(["width"], each)) for each in (None, "int8"))
    return max(forms, key=lambda form: float(form.predict(_uniform_plans(form)).objective.max()))


def _uniform_plans(problem: LayerProblem) -> Choices:
    return problem.actions.effective[:, action(np.arange(REMOVED), 0)].T
