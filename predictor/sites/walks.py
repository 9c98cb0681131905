"""The plans to measure before the predictor is fitted."""

import math
from itertools import chain, zip_longest

import numpy as np

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Plan

# BoundaryDPT walks 8 of 12 layers. Further on, accuracy collapses, and the fit would follow the collapse.
WALKED_SHARE = 2 / 3


def single_site_plans(depth: int) -> list[Plan]:
    return [Plan.from_mask(mask) for mask in np.eye(2 * depth, dtype=bool)]


def three_walks(site_errors: Floats) -> tuple[list[Plan], ...]:
    """MAP's walks: attention only, GELU only, and both in turn. The sites of least error go first."""
    attention = tuple(np.argsort(site_errors[ATTENTION_SITES], kind="stable"))[:-1]
    gelu = tuple(np.argsort(site_errors[GELU_SITES], kind="stable"))
    steps = math.ceil(WALKED_SHARE * len(gelu))
    return (
        [Plan(attention=attention[:step]) for step in range(1, steps + 1)],
        [Plan(gelu=gelu[:step]) for step in range(1, steps + 1)],
        [Plan(attention[: step // 2], gelu[: step - step // 2]) for step in range(2, len(gelu) + 1)],
    )


def walk_plans(site_errors: Floats) -> list[Plan]:
    """The three walks interleaved, so that the list is of use however early it is cut off."""
    return list(dict.fromkeys(chain([Plan()], *zip_longest(*three_walks(site_errors), fillvalue=Plan()))))
