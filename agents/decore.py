"""DECORE, by Alwani et al.: each channel's agent learns to keep or drop it, and one threshold prunes all."""

from dataclasses import replace

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.agents.uniform import widths_alone
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.predictor.layers.actions import REMOVED, Choices, action
from vitprune.predictor.layers.problem import LayerProblem

THRESHOLDS = 400


class Decore(Searcher):
    problem_type = LayerProblem

    def search(self) -> None:
        if self.problem.learn_channels is None:
            raise InputError("decore runs the model itself. Give --model and --data.")
        scores, actions = self.problem.learn_channels(), widths_alone(self.problem).actions
        thresholds = np.quantile(
            np.concatenate([[-np.inf], *scores]), np.linspace(0, 1, THRESHOLDS), method="lower"
        )
        levels = np.zeros((THRESHOLDS, len(actions)), dtype=int)
        for owner, kept, own in zip(actions.owners, actions.kept, scores, strict=True):
            wanted = (own > thresholds[:, None]).mean(axis=1)
            levels[:, owner] = np.abs(kept[:REMOVED] - wanted[:, None]).argmin(axis=1)
        self.add(actions.legal(action(levels, 0)))

    def decode(self, row: Choices) -> Plan:
        return replace(super().decode(row), importance="decore")
