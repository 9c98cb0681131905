"""The contents of `policy.safetensors`."""

from dataclasses import dataclass

import numpy as np

POLICY = "policy.safetensors"


@dataclass(frozen=True)
class Policy:
    """A trained agent's weights, and the versions of the observation and of the network."""

    weights: dict[str, np.ndarray]
    observation_version: int
    network: int
