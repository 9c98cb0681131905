"""A target in the terms of the search, whose speed-ups are all over the dense float model."""

import math
from dataclasses import dataclass

from vitprune.core.target import Target


@dataclass(frozen=True)
class Aim:
    """The search's target, with the factors that turn its speed-ups back into the user's.

    Attributes:
        target: Its speed-up is on the runtime that is searched on, and stands for any limit on the latency.
        proxy_ratio: A speed-up on that runtime, over the same plan's on the one that is deployed.
        reference_ratio: The speed-up of the model that the user's is relative to, over the dense float model.
        dense_ms: The dense float model's latency, if the user limits the latency.
    """

    target: Target
    proxy_ratio: float = 1.0
    reference_ratio: float = 1.0
    dense_ms: float | None = None

    def as_asked(self, speedup: float) -> float:
        return speedup / self.proxy_ratio / self.reference_ratio

    def in_words(self, speedup: float) -> str:
        if self.dense_ms:
            return f"at {self.dense_ms * self.proxy_ratio / speedup:.3g} ms"
        return f"{math.floor(100 * self.as_asked(speedup)) / 100:.2f}x faster"
