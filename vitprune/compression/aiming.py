"""From the user's limits on speed to the search's aim."""

from dataclasses import replace

from vitprune.compression.space import SearchSpace
from vitprune.core.aim import Aim
from vitprune.core.plan import Plan
from vitprune.evaluator.baselines import Baselines
from vitprune.evaluator.evaluator import Evaluator
from vitprune.pruning.sizes import count_parameters
from vitprune.runtimes.timing import Repeats, time_side_by_side


def take_aim(space: SearchSpace, evaluator: Evaluator | None, baselines: Baselines | None) -> Aim:
    """Returns the target with its limits on speed as one speed-up over the dense float model."""
    target, reference_ratio = space.config.target, 1.0
    if baselines:
        reference_ratio = baselines.gain(baselines.reference(target, baselines.runtime))
    dense_ms = _dense_ms(space, evaluator, baselines) if target.latency_ms else None
    speedups = [target.speedup * reference_ratio] if target.speedup else []
    speedups += [dense_ms / target.latency_ms] if dense_ms and target.latency_ms else []
    speedup = max(*speedups, 1.0) if speedups else None
    searched = replace(target, speedup=speedup, latency_ms=None, relative_to=None, max_class_drop=None)
    if evaluator and (teacher := evaluator.workload.teacher) and target.fewer_params:
        # The search counts the student's parameters, and the user their own model's.
        ratio = count_parameters(teacher.dense) / count_parameters(evaluator.workload.dense)
        searched = replace(searched, fewer_params=max(100 - (100 - target.fewer_params) * ratio, 1e-6))
    return Aim(searched, 1.0, reference_ratio, dense_ms)


def on_proxy(aim: Aim, space: SearchSpace, evaluator: Evaluator) -> Aim:
    """Returns the aim for the runtime that plans are tried on. Runtimes differ most in what int8 gains."""
    if not evaluator.has_proxy or space.device or "bits" not in space.levers:
        return aim
    plan = in_int8(evaluator.base_size, evaluator)
    evaluator.use_as_proxy_reference(plan)
    ratio = evaluator.speedup(plan).measured / evaluator.deployed_speedup(plan).measured
    wanted = aim.target.speedup
    return replace(
        aim, target=replace(aim.target, speedup=wanted and max(wanted * ratio, 1.0)), proxy_ratio=ratio
    )


def in_int8(image_size: int | None, evaluator: Evaluator) -> Plan:
    """Returns the plan of the whole model in int8, at an image size."""
    engine = evaluator.uncut_engine if evaluator.workload.teacher else evaluator.deployed_dense()
    return replace(evaluator.workload.int8_plan(engine), image_size=image_size)


def _dense_ms(space: SearchSpace, evaluator: Evaluator | None, baselines: Baselines | None) -> float:
    if baselines:
        return baselines.in_float(baselines.runtime).latency_ms
    if space.device:
        return space.device.times.latency_ms
    if evaluator is None:
        assert space.stored
        return space.stored.latency_ms

    def time() -> list[float]:
        timers = [evaluator.timer(evaluator.deployed_dense())]
        return [time_side_by_side(timers, Repeats(evaluator.budget.timing_seconds / 3)).latency_ms()]

    return evaluator.timed("dense latency", time)[0]
