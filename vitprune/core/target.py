"""What the user asks for."""

import math
from dataclasses import astuple, dataclass

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats

BYTES_PER_MB = 1e6


@dataclass(frozen=True)
class Target:
    """Limits that must all hold.

    `max_drop` alone asks for the fastest model within it. Any other target asks for the most accurate.

    Args:
        speedup: The least speed-up over the dense model.
        max_drop: The greatest loss of accuracy, in points.
        budget: The exact number of sites to remove, in ViTPrune-v0.
        max_size_mb: The greatest size of the model's file.
        fewer_params: The least percentage of the parameters to remove, in JointCompress-v0.
    """

    speedup: float | None = None
    max_drop: float | None = None
    budget: int | None = None
    max_size_mb: float | None = None
    fewer_params: float | None = None

    def __post_init__(self) -> None:
        if self.speedup is not None and not 1 <= self.speedup < math.inf:
            raise InputError(f"--speedup is a ratio of at least 1, such as 1.5, not {self.speedup}.")
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise InputError(f"--max-drop is in points of accuracy, from 0 to 100, not {self.max_drop}.")
        if self.budget is not None and not (self.budget >= 0 and float(self.budget).is_integer()):
            raise InputError(f"--budget is a number of sites to remove, 0 or more, not {self.budget}.")
        if self.max_size_mb is not None and not 0 < self.max_size_mb < math.inf:
            raise InputError(f"--max-size-mb is a size above 0, not {self.max_size_mb}.")
        if self.fewer_params is not None and not 1 <= self.fewer_params < 100:
            raise InputError(f"--fewer-params is a percentage, such as 75, not {self.fewer_params}.")

    def __str__(self) -> str:
        forms = ("at least {:g}x faster", "at most {:g} points lost", "{} sites removed", "at most {:g} MB")
        limits = zip((*forms, "at least {:g}% fewer parameters"), astuple(self), strict=True)
        return ", ".join(form.format(limit) for form, limit in limits if limit is not None) or "none"

    @property
    def wants_fastest(self) -> bool:
        return self.max_drop is not None and self == Target(max_drop=self.max_drop)

    def limits(self) -> Floats:
        """ViTPrune-v0's four limits in field order, with NaN for those not set."""
        return np.array([self.speedup, self.max_drop, self.budget, self.max_size_mb], dtype=float)
