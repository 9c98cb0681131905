"""Which targets a profile's model can meet at all."""

from collections.abc import Collection

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.profile import Profile
from vitprune.core.target import Target
from vitprune.predictor.costs import PlanCosts, leanest_mask, plan_speedup
from vitprune.predictor.settings import fastest_plan


def check_reachable(profile: Profile, target: Target, levers: Collection[str] = ("depth",)) -> None:
    """Refuses a target that no plan can meet, and names the most that is possible."""
    costs = PlanCosts(profile.layout, profile.latency)
    leanest, greatest = leanest_mask(costs.depth), greatest_speedup(profile, levers)
    if target.budget is not None and target.budget > leanest.sum():
        raise InputError(
            f"--budget {target.budget} is out of reach: at most {leanest.sum()} sites can go, "
            "since one attention layer must stay."
        )
    most, or_else = int(leanest.sum()), ""
    if target.budget is not None:
        most, or_else = target.budget, ", or raise --budget"
        setting = fastest_plan(profile.layout, profile.latency, levers).setting
        costs = PlanCosts(profile.layout, profile.latency, setting)
        greatest = float(costs.speedup(costs.fastest_mask(most)))
    if target.speedup is not None and target.speedup > max(greatest, 1):
        raise InputError(
            f"--speedup {target.speedup:g} is out of reach: the greatest possible speed-up here is "
            f"{np.floor(greatest * 100) / 100:.2f}x (predicted from measured layer costs), with "
            f"--levers {','.join(levers)} used to the utmost. Ask for less{or_else}."
        )
    if target.max_size_mb is not None and target.max_size_mb < (least := costs.least_size_mb(most)):
        raise InputError(
            f"--max-size-mb {target.max_size_mb:g} is out of reach: the smallest possible model has "
            f"{np.ceil(least * 100) / 100:.2f} MB. Allow more{or_else}."
        )


def greatest_speedup(profile: Profile, levers: Collection[str]) -> float:
    return plan_speedup(
        profile.layout, profile.latency, fastest_plan(profile.layout, profile.latency, levers)
    )
