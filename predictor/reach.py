"""The check that a profile's model can meet a target at all."""

import math
from dataclasses import replace

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.flags import flag
from vitprune.core.plan import ATTENTION_SITES, Masks
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.predictor.problem import Outcome, Problem


def check_reachable(problem: Problem) -> None:
    """Refuses a target that no plan meets, and names the most that its limit can ask for."""
    target, most = problem.target, (problem.steps - 1) * ("depth" in problem.units.levers)
    if target.budget is not None and target.budget > most:
        raise InputError(
            f"--budget {target.budget} is out of reach: at most {most} sites can go, "
            "since one attention layer must stay."
        )
    advice = "Ask for less, or " + ("allow more --levers." if target.budget is None else "raise --budget.")
    for name in ("speedup", "max_size_mb", "fewer_params"):
        if (limit := getattr(target, name)) is None or (name, limit) == ("speedup", 1):
            continue
        alone = replace(problem, target=Target(**{name: limit}))
        best = alone.outcome(
            alone.smallest if target.budget is None else cheapest_of_budget(alone, target.budget)
        )
        if alone.judge(best).shortfall:
            raise InputError(
                f"{flag(name)} {limit:g} is out of reach: {_in_reach(name, best, problem)}. {advice}"
            )


def _in_reach(limit: str, best: Outcome, problem: Problem) -> str:
    if limit == "speedup":
        return f"the fastest plan is predicted to be {math.floor(100 / best.latency_share) / 100:.2f}x faster"
    if limit == "fewer_params":
        return f"the smallest possible model has {math.floor(100 - 100 * best.params_share)}% fewer"
    size_mb = best.size_share * problem.profile.size_bytes / BYTES_PER_MB
    return f"the smallest possible model has {math.ceil(100 * size_mb) / 100:.2f} MB"


def cheapest_of_budget(problem: Problem, budget: int) -> Masks:
    """Returns the plan of least cost with so many sites gone.

    Given the last attention layer, savings add up.
    """
    sites, masks = np.arange(problem.steps), []
    for last in sites[ATTENTION_SITES]:
        mask = (sites > last) & (sites % 2 == 0)
        free = sites[~mask & (sites != last)]
        if mask.sum() <= budget:
            best_first = free[problem.cost(problem.outcome(mask | (sites == free[:, None]))).argsort()]
            masks.append(mask | np.isin(sites, best_first[: budget - mask.sum()]))
    return min(masks, key=lambda mask: float(problem.cost(problem.outcome(mask))))
