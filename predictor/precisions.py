"""The precisions that are worth searching, by the timings of the uncut model."""

import math
from dataclasses import replace

from vitprune.core.plan import Precision
from vitprune.core.profile import Profile

# For every layer at once, int8 must be this much faster, and may lose this many points.
MIN_INT8_SPEEDUP, MAX_INT8_DROP_POINTS = 1.03, 5


def pinned_precision(profile: Profile, limits_size: bool) -> Precision | None:
    """Returns int8 if it helps with the speed or the size, and loses little accuracy."""
    speedups, in_int8 = _uncut_speedups(profile), replace(profile.base, linear_precision="int8")
    drop = next((profile.accuracy - each.accuracy for each in profile.samples if each.plan == in_int8), 0)
    is_useful = "int8" in speedups and (
        limits_size or speedups["int8"] >= MIN_INT8_SPEEDUP * speedups.get(None, 1)
    )
    return "int8" if is_useful and drop <= MAX_INT8_DROP_POINTS else None


def without_slow_int4(profile: Profile) -> Profile:
    """Returns the profile without 4 bits, if the whole model was no faster in them than in int8."""
    speedups = _uncut_speedups(profile)
    if speedups.get("int4", math.inf) > speedups.get("int8", 0):
        return profile
    layers = (
        replace(layer, errors={key: each for key, each in layer.errors.items() if key != "int4"})
        for layer in profile.layers
    )
    return replace(profile, layers=tuple(layers))


def _uncut_speedups(profile: Profile) -> dict[Precision | None, float]:
    """Returns the speed-up at each precision that the profiled model was timed in as a whole."""
    uncut = (
        each
        for each in profile.timings
        if each.plan.in_float == replace(profile.base, image_size=profile.image_size)
    )
    return {
        next(iter(kinds), None): each.speedup for each in uncut if len(kinds := each.plan.low_precisions) < 2
    }
