"""The whole models that a profile times side by side, and that its latency model is fitted to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from vitprune.core.digest import digest
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile, TimedPlan
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor import probes
from vitprune.predictor.token_counts import LIKELIEST_KIND
from vitprune.predictor.units import Layers
from vitprune.predictor.validation import latency_errors_percent
from vitprune.runtimes.timing import Repeats, time_side_by_side

# The last so many models check the latency model, and then join its fit.
CHECK_PLANS = 3
# A timing window is for this many models, and grows with more.
MODELS_PER_WINDOW = 10
# An exported engine holds its own weights, so only this much of them is open at a time.
OPEN_BYTES, MIN_OPEN_MODELS = 1e9, 4
# Every figure is a ratio to the dense model's, so that is timed more often than the others.
DENSE_TIMERS = 3


def timing_probes(profile: Profile, seed: int, sizes: Sequence[int] = (), merges: bool = False) -> list[Plan]:
    """Returns the models to time, with some at each of `sizes` and, with `merges`, some that merge tokens."""
    if profile.has_sites:
        precisions = (None, "int8") if "bits" in profile.levers else (None,)
        drawn = probes.random_site_plans(profile.depth, CHECK_PLANS, np.random.default_rng(seed))
        known = probes.depth_probes(profile.depth)
        at_base = partial(replace, image_size=profile.base.image_size)
        plans = [at_base(plan, linear_precision=each) for plan in known for each in precisions]
        checks = [at_base(plan, linear_precision=precisions[-1]) for plan in drawn]
        uncut = plans[: len(precisions)]
    else:
        units = Layers(profile, profile.levers)
        whole, uncut = probes.width_probes(units, seed), list(map(units.decode, units.starts))
        plans, checks = whole[: max(len(whole) - CHECK_PLANS, len(uncut))], whole[len(uncut) :][-CHECK_PLANS:]
        uncut = [each for each in uncut if each.low_precisions <= {"int8"}]
    plans += [replace(plan, image_size=size) for size in sizes for plan in (*uncut, *checks[-1:])]
    if merges and (layout := profile.layout):
        for size in (None, *sizes[len(sizes) // 2 :][:1]):
            patches = layout.patches(size)
            # The first costs what merging does, and the second shows what fewer tokens save.
            for counts in ((1,) * min(layout.depth - 1, patches - 1), (patches // 2,)):
                plans += [
                    replace(each, image_size=size, merge=counts, merge_kind=LIKELIEST_KIND) for each in uncut
                ]
    return list(dict.fromkeys([*plans, *checks]))


def with_checked_timings(profile: Profile, timings: Sequence[TimedPlan]) -> Profile:
    """Returns the profile with these timings, and with its error on the last few before those joined."""
    errors = latency_errors_percent(profile.with_timings(timings[:-CHECK_PLANS]), timings[-CHECK_PLANS:])
    return replace(profile.with_timings(timings), check_error_percent=float(np.median(errors)))


def time_plans(evaluator: Evaluator, plans: Sequence[Plan], seconds: float | None = None) -> list[TimedPlan]:
    """Times plans beside the dense model, as many at a time as memory allows."""
    workload, progress, at_once = evaluator.workload, evaluator.progress, len(plans)
    if workload.runtime.exports:
        at_once = max(int(OPEN_BYTES / evaluator.dense_engine.size_bytes), MIN_OPEN_MODELS)

    def speedups(group: Sequence[Plan]) -> list[float]:
        timers = [evaluator.timer(evaluator.dense_engine)] * DENSE_TIMERS
        for plan in progress.track("Building models to time", group):
            timers.append(evaluator.timer(evaluator.unrepaired_engine(plan), plan.image_size))
        window = (seconds or evaluator.budget.timing_seconds) * len(timers) / MODELS_PER_WINDOW
        times_ms = time_side_by_side(
            timers, Repeats(window, max_rounds=60), progress, "Timing models"
        ).steady_ms()
        return (times_ms[:DENSE_TIMERS].mean() / times_ms[DENSE_TIMERS:]).tolist()

    def measure() -> list[float]:
        return [
            each
            for start in range(0, len(plans), at_once)
            for each in speedups(plans[start : start + at_once])
        ]

    return list(map(TimedPlan, plans, evaluator.timed(f"models {digest(repr(plans).encode())}", measure)))
