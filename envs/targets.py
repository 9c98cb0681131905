"""The targets that episodes are given: named by the caller, or drawn."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats
from vitprune.core.problem import BUDGET, DROP, SIZE, SPEEDUP, Problem
from vitprune.core.target import Target

GREATEST_DRAWN_SPEEDUP = 2.5
# Speed-ups need the finest decisions, since a budget or a size only counts sites.
KIND_CHANCES = {SPEEDUP: 0.7, DROP: 0.1, BUDGET: 0.1, SIZE: 0.1}
GREATEST_DRAWN_DROP = 20
GREATEST_DRAWN_SHARE = 0.5


def as_target(target: Target | Mapping[str, Any] | None) -> Target:
    if isinstance(target, Target):
        return target
    try:
        return Target(**(target or {}))
    except TypeError:
        raise InputError(
            f"A target gives numbers for speedup, max_drop, budget or max_size_mb, not {target!r}."
        ) from None


def start_target(problem: Problem, options: Mapping[str, Any] | None, rng: np.random.Generator) -> Target:
    """What `reset`'s options name, or else the problem's own, or else a drawn speed-up."""
    target = as_target(options.get("target", options)) if options else problem.target
    return Target(speedup=rng.uniform(*speedup_range(problem))) if target == Target() else target


def speedup_range(problem: Problem) -> tuple[float, float]:
    return 1.0, min(max(problem.costs.greatest_speedup, 1.0), GREATEST_DRAWN_SPEEDUP)


def draw_limits(problem: Problem, rng: np.random.Generator, count: int) -> Floats:
    """Rows of `Target.limits`, each with one limit of any kind."""
    drawn = np.empty((count, len(KIND_CHANCES)))
    drawn[:, SPEEDUP] = rng.uniform(*speedup_range(problem), count)
    drawn[:, DROP] = problem.setting_points + rng.uniform(0, GREATEST_DRAWN_DROP, count)
    drawn[:, BUDGET] = rng.integers(0, int(GREATEST_DRAWN_SHARE * problem.sites) + 1, count)
    drawn[:, SIZE] = problem.dense_size_mb * rng.uniform(1 - GREATEST_DRAWN_SHARE, 1, count)
    kinds = rng.choice(list(KIND_CHANCES), count, p=list(KIND_CHANCES.values()))
    return np.where(kinds[:, None] == np.arange(len(KIND_CHANCES)), drawn, np.nan)
