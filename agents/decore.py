"""DECORE, by Alwani et al.: each channel's agent learns to keep or drop it, and one threshold prunes all."""

from dataclasses import replace

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.agents.uniform import widths_alone
from vitprune.core.config import JOINT_ENV
from vitprune.core.errors import InputError
from vitprune.core.layout import REMOVED
from vitprune.core.plan import Plan
from vitprune.predictor.units import Layers, Rows, action

THRESHOLDS = 400


class Decore(Searcher):
    environments = (JOINT_ENV,)

    def search(self) -> None:
        if self.problem.learn_channels is None:
            raise InputError("decore runs the model itself. Give --model and --data.")
        scores, units = self.problem.learn_channels(), widths_alone(self.problem).units
        assert isinstance(units, Layers)
        thresholds = np.quantile(
            np.concatenate([[-np.inf], *scores]), np.linspace(0, 1, THRESHOLDS), method="lower"
        )
        levels = np.zeros((THRESHOLDS, len(units)), dtype=int)
        for owner, kept, own in zip(units.owners, units.kept, scores, strict=True):
            wanted = (own > thresholds[:, None]).mean(axis=1)
            levels[:, owner] = np.abs(kept[:REMOVED] - wanted[:, None]).argmin(axis=1)
        self.add(units.legal(action(levels, 0)))

    def decode(self, row: Rows) -> Plan:
        return replace(super().decode(row), importance="decore")
