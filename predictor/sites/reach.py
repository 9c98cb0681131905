"""The check that a profile's model can meet a target at all."""

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.target import Target
from vitprune.predictor.sites.costs import PlanCosts


def check_reachable(costs: PlanCosts, target: Target, greatest: float, levers: str) -> None:
    """Refuses a target that no plan meets. `costs` are those of the fastest setting of these `levers`."""
    most, or_else = 2 * costs.depth - 1 if "depth" in levers else 0, ""
    if target.budget is not None:
        if target.budget > most:
            raise InputError(
                f"--budget {target.budget} is out of reach: at most {most} sites can go, "
                "since one attention layer must stay."
            )
        most, or_else = target.budget, ", or raise --budget"
        greatest = float(costs.speedup(costs.fastest_mask(most)))
    if target.speedup is not None and target.speedup > max(greatest, 1):
        raise InputError(
            f"--speedup {target.speedup:g} is out of reach: the greatest possible speed-up here is "
            f"{np.floor(greatest * 100) / 100:.2f}x (predicted from measured layer costs), with "
            f"--levers {levers} used in full. Ask for less{or_else}."
        )
    if target.max_size_mb is not None and target.max_size_mb < (least := costs.least_size_mb(most)):
        raise InputError(
            f"--max-size-mb {target.max_size_mb:g} is out of reach: the smallest possible model has "
            f"{np.ceil(least * 100) / 100:.2f} MB. Allow more{or_else}."
        )
