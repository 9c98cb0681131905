"""From the user's limits on speed to the search's aim, and from a profile to what is in reach."""

import math
from dataclasses import replace
from typing import Any

import torch

from vitprune.agents.greedy import greedy_plan
from vitprune.baselines.table import Baselines
from vitprune.core.aim import Aim
from vitprune.core.errors import OutOfReachError
from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.base import Problem
from vitprune.runtimes.timing import Repeats, time_side_by_side
from vitprune.spaces.base import SearchSpace

# Finetuning leaves about a third of the points that the repaired model loses.
RECOVERY_FACTOR, UNRECOVERABLE_POINTS = 3, 40
TRIED_PLANS, BISECTION_STEPS = 2, 6


def take_aim(space: SearchSpace, evaluator: Evaluator | None, baselines: Baselines | None) -> Aim:
    target, proxy_ratio, reference_ratio = space.config.target, 1.0, 1.0
    if evaluator and evaluator.has_proxy and not space.table and "bits" in space.levers:
        # The runtimes differ most in what int8 gains.
        plan = evaluator.workload.int8_plan(evaluator.dense_engine)
        evaluator.use_as_proxy_reference(plan)
        proxy_ratio = evaluator.speedup(plan).measured / evaluator.deployed_speedup(plan).measured
    if baselines:
        reference = baselines.reference(target, baselines.runtime)
        reference_ratio = reference.over(baselines.in_float(baselines.runtime)).measured
    dense_ms = _dense_ms(space, evaluator, baselines) if target.latency_ms else None
    speedups = [target.speedup * reference_ratio] if target.speedup else []
    speedups += [dense_ms / target.latency_ms] if dense_ms and target.latency_ms else []
    speedup = max(max(speedups) * proxy_ratio, 1.0) if speedups else None
    searched = replace(target, speedup=speedup, latency_ms=None, relative_to=None, max_class_drop=None)
    return Aim(searched, proxy_ratio, reference_ratio, dense_ms)


def check_recoverable(space: SearchSpace, evaluator: Evaluator, free: float, profile: Any) -> None:
    """Refuses a speed at which even finetuning will not keep the limit on the drop.

    Tokens and resolution are not yet tried. They are credited with half of the speed-up beyond the best
    baseline's, `free`, on a log scale and at no loss.
    """
    wanted, max_drop = space.aim.target.speedup, space.aim.target.max_drop
    if not wanted or max_drop is None:
        return
    needed = math.sqrt(wanted * min(free, wanted)) if space.varies_setting else wanted
    dense, samples = space.evaluate(Plan(), evaluator).accuracy, list[Sample]()
    for _ in range(TRIED_PLANS):
        plan = _greedy_solution(space, profile, needed)[1]
        samples.append(space.evaluate(plan.in_float, evaluator))
        profile = space.with_sample(profile, samples[-1])
        drop = dense - max(each.accuracy for each in samples)
        if drop <= UNRECOVERABLE_POINTS + RECOVERY_FACTOR * max_drop:
            return
    raise OutOfReachError(
        f"The target, {space.config.target}, is out of reach: the best of {TRIED_PLANS} plans toward it "
        f"was measured to lose {drop:.0f} points before finetuning.",
        profile,
    )


def speedup_in_reach(space: SearchSpace, profile: Any, max_drop: float) -> float:
    """The search's greatest speed-up that is predicted to keep the limit after finetuning."""
    low, high = 1.0, space.greatest_speedup(profile)
    for _ in range(BISECTION_STEPS):
        middle = math.sqrt(low * high)
        low, high = (
            (middle, high)
            if _predicted_drop(space, profile, middle) <= RECOVERY_FACTOR * max_drop
            else (low, middle)
        )
    return low


def _greedy_solution(space: SearchSpace, profile: Any, speedup: float) -> tuple[Problem, Plan]:
    problem = space.problem(profile, Target(speedup), Plan(), (), None)
    return problem, greedy_plan(problem)


def _predicted_drop(space: SearchSpace, profile: Any, speedup: float) -> float:
    problem, plan = _greedy_solution(space, profile, speedup)
    prediction = problem.predict(problem.encode(plan))
    return problem.dense_accuracy - (0 if prediction.shortfall else float(prediction.accuracy))


def _dense_ms(space: SearchSpace, evaluator: Evaluator | None, baselines: Baselines | None) -> float:
    if baselines:
        return baselines.in_float(baselines.runtime).latency_ms
    if space.table or evaluator is None:
        return space.dense_latency_ms(None if space.table else space.stored)

    def time() -> dict[str, torch.Tensor]:
        timers = [evaluator.timer(evaluator.deployed_dense())]
        timing = time_side_by_side(timers, Repeats(evaluator.budget.timing_seconds / 3))
        return {"ms": torch.tensor(timing.latency_ms())}

    return float(evaluator.journal.once("dense latency", time)["ms"])
