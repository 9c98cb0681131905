"""The contents of `policy.safetensors`."""

from dataclasses import dataclass

import numpy as np

POLICY = "policy.safetensors"


@dataclass(frozen=True)
class Policy:
    """A trained agent's weights, and the numbers that the file's metadata holds.

    Attributes:
        observation_version: 2 for the observation of `lookahead=True`, and else 1.
        network: 2 in ViTPrune-v0 and 4 in JointCompress-v0. A plain `MlpPolicy` is stored without one in
            the first, and with 3 in the second.
    """

    weights: dict[str, np.ndarray]
    observation_version: int
    network: int
