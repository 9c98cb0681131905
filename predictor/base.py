"""The search problem: all that a searcher or an environment sees of a model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vitprune.core.plan import Floats, Plan
from vitprune.core.target import Target

# Plans as integers. The last axis runs over an episode's steps.
Rows = NDArray[Any]

# Values lie in 0..100, so this much puts every plan that misses below every plan that does not.
MISS_PENALTY = 100.0


@dataclass(frozen=True)
class Prediction:
    """Predictions for an array of plans.

    Attributes:
        accuracy: In percent, after the quick repair.
        speedup: Over the dense model.
        value: What the search maximises among the plans that meet the target.
        shortfall: 0 for a plan that meets the target, and more the further it is from it.
    """

    accuracy: Floats
    speedup: Floats
    value: Floats
    shortfall: Floats

    @property
    def objective(self) -> Floats:
        return self.value - penalty(self.shortfall)


class Problem(ABC):
    """A target, and predictors that are fitted to a profile. It needs NumPy alone.

    Attributes:
        evaluations_per_round: The proposals that are really evaluated between two refits.
    """

    target: Target
    evaluations_per_round: ClassVar[int]

    @property
    @abstractmethod
    def steps(self) -> int:
        """The length of a row, and of an episode."""

    @property
    @abstractmethod
    def dense_accuracy(self) -> float: ...

    @property
    @abstractmethod
    def greatest_speedup(self) -> float: ...

    @property
    @abstractmethod
    def maximises_accuracy(self) -> bool:
        """Whether a plan's value is its accuracy alone."""

    @abstractmethod
    def predict(self, rows: Rows) -> Prediction: ...

    @abstractmethod
    def encode(self, plan: Plan) -> Rows: ...

    @abstractmethod
    def decode(self, row: Rows) -> Plan: ...

    @abstractmethod
    def options(self, step: int) -> Rows:
        """The distinct values that a row can have at this step."""

    def canonical(self, rows: Rows) -> Rows:
        """The rows that these stand for."""
        return rows

    def uncertainty(self, rows: Rows) -> Floats:
        """The predictor's uncertainty, which is greater where the samples say less."""
        return np.zeros(rows.shape[:-1])


def penalty(shortfall: Floats) -> Floats:
    return np.where(shortfall > 0, MISS_PENALTY * (1 + shortfall), 0.0)
