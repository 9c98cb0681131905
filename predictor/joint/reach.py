"""Which targets a joint profile's model can meet at all."""

import math

from vitprune.core.errors import InputError
from vitprune.core.target import BYTES_PER_MB
from vitprune.predictor.joint.problem import JointProblem


def check_reachable(problem: JointProblem) -> None:
    """Refuses a target that even the leanest plan is predicted to miss."""
    leanest = problem.outcome(problem.leanest)
    if leanest.shortfall > 0:
        latency, params, size = leanest.shares
        raise InputError(
            f"The target, {problem.target}, is out of reach. The leanest model is predicted to be "
            f"{math.floor(100 / latency) / 100:.2f}x faster, with {math.floor(100 * (1 - params))}% fewer "
            f"parameters and {size * problem.space.profile.size_bytes / BYTES_PER_MB:.3g} MB. "
            "Ask for less, or allow more --levers."
        )


def greatest_speedup(problem: JointProblem) -> float:
    return max(float(1 / problem.outcome(problem.leanest).shares[0]), 1.0)
