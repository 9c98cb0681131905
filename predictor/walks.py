"""Which plans to measure before the predictor is fitted."""

import math
from itertools import chain, zip_longest

import numpy as np

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Plan

# BoundaryDPT walks 8 of 12 layers. Further on, accuracy collapses, and the fit would chase the collapse.
WALKED_SHARE = 2 / 3


def single_site_plans(depth: int) -> list[Plan]:
    return [Plan.from_mask(mask) for mask in np.eye(2 * depth, dtype=bool)]


def walk_plans(site_harm: Floats) -> list[Plan]:
    """MAP's three walks: attention only, GELU only, and both in turn. The least harmful sites go first.

    The walks are interleaved, so that the list is of use however early it is cut off.
    """
    attention = tuple(np.argsort(site_harm[ATTENTION_SITES], kind="stable"))[:-1]
    gelu = tuple(np.argsort(site_harm[GELU_SITES], kind="stable"))
    steps = math.ceil(WALKED_SHARE * len(gelu))
    walks = (
        [Plan(attention=attention[:step]) for step in range(1, steps + 1)],
        [Plan(gelu=gelu[:step]) for step in range(1, steps + 1)],
        [Plan(attention[: step // 2], gelu[: step - step // 2]) for step in range(2, len(gelu) + 1)],
    )
    return list(dict.fromkeys(chain([Plan()], *zip_longest(*walks, fillvalue=Plan()))))
