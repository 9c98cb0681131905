"""What the user asks for."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats

BYTES_PER_MB = 1e6
REFERENCES = {"given": "the model as given", "best": "the best free conversion"}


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
        latency_ms: The greatest median latency of a batch.
        relative_to: What `speedup` is over, unless that is the dense float model on the same runtime:
            "given" for the model in eager PyTorch, or "best" for the best baseline.
        max_class_drop: The greatest loss of any one class's recall, in points.
    """

    speedup: float | None = None
    max_drop: float | None = None
    budget: int | None = None
    max_size_mb: float | None = None
    fewer_params: float | None = None
    latency_ms: float | None = None
    relative_to: Literal["given", "best"] | None = None
    max_class_drop: float | None = None

    def __post_init__(self) -> None:
        if self.speedup is not None and not 1 <= self.speedup < math.inf:
            raise InputError(f"--speedup is a ratio of at least 1, such as 1.5, not {self.speedup}.")
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise InputError(f"--max-drop is in points of accuracy, from 0 to 100, not {self.max_drop}.")
        if self.max_class_drop is not None and not 0 <= self.max_class_drop <= 100:
            raise InputError(f"--max-class-drop is in points, from 0 to 100, not {self.max_class_drop}.")
        if self.budget is not None and not (self.budget >= 0 and float(self.budget).is_integer()):
            raise InputError(f"--budget is a number of sites to remove, 0 or more, not {self.budget}.")
        if self.max_size_mb is not None and not 0 < self.max_size_mb < math.inf:
            raise InputError(f"--max-size-mb is a size above 0, not {self.max_size_mb}.")
        if self.fewer_params is not None and not 1 <= self.fewer_params < 100:
            raise InputError(f"--fewer-params is a percentage, such as 75, not {self.fewer_params}.")
        if self.latency_ms is not None and not 0 < self.latency_ms < math.inf:
            raise InputError(f"--latency-ms is a time above 0, not {self.latency_ms}.")

    def __str__(self) -> str:
        return ", ".join(self.phrases().values()) or "none"

    def phrases(self) -> dict[str, str]:
        """Each limit in words, by its name."""
        over = f" than {REFERENCES[self.relative_to]}" if self.relative_to else ""
        forms = {
            "speedup": f"at least {{:g}}x faster{over}",
            "latency_ms": "at most {:g} ms",
            "max_drop": "at most {:g} point" + "s" * (self.max_drop != 1) + " lost",
            "max_class_drop": "no class losing over {:g} point" + "s" * (self.max_class_drop != 1),
            "budget": "{} sites removed",
            "max_size_mb": "at most {:g} MB",
            "fewer_params": "at least {:g}% fewer parameters",
        }
        limits = {name: getattr(self, name) for name in forms}
        return {name: forms[name].format(limit) for name, limit in limits.items() if limit is not None}

    @property
    def wants_fastest(self) -> bool:
        return self.max_drop is not None and self == Target(
            max_drop=self.max_drop, max_class_drop=self.max_class_drop
        )

    def limits(self) -> Floats:
        """Returns the five limits that a search knows, in field order, with NaN for those not set."""
        limits = (self.speedup, self.max_drop, self.budget, self.max_size_mb, self.fewer_params)
        return np.array(limits, dtype=float)
