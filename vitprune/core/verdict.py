"""The verdict: which limits the measurements miss, and the command to try next."""

import math
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from operator import eq, ge, le
from typing import Any

from vitprune.core.config import OWN_SEARCHER, Config
from vitprune.core.flags import flag
from vitprune.core.result import Result
from vitprune.core.secrets import without_password
from vitprune.core.target import BYTES_PER_MB

# They name this run's folder or its objects in Python, and so do not carry over.
NOT_REPEATED = (
    "out",
    "resume",
    "replay",
    "optimize",
    "in_memory_model",
    "in_memory_data",
    "in_memory_transform",
)
# Twice the finetuning gains about this much.
POINTS_FROM_MORE_TIME = 1.0
# A limit that is suggested leaves this much room for the next timing's noise.
SLACK = 1.03
# A loss that gets a warning, whatever the target.
HEAVY_LOSS_POINTS = 10
# How a figure must compare with its limit, where that is not "at most".
HOLDS = {"speedup": ge, "fewer_params": ge, "budget": eq}


def with_verdict(result: Result, config: Config, class_warnings: Iterable[str] = ()) -> Result:
    figures, target = measured_figures(result), result.target
    missed = tuple(
        name for name in target.phrases() if not HOLDS.get(name, le)(figures[name], getattr(target, name))
    )
    result = replace(result, target_met=not (missed or result.unverified), missed=missed)
    result = replace(result, warnings=(*_warnings(result), *class_warnings))
    changes = _changes(result, config) if missed and not result.unverified else {}
    return replace(result, next_command=_command(config, changes)) if changes else result


def measured_figures(result: Result) -> dict[str, float]:
    """The figure that each limit is judged by. Under a latency table, the speed is predicted."""
    plan, dense, pruned, there = result.plan, result.dense, result.pruned, result.on_target
    assert plan and dense and pruned and result.asked_speedup and result.drop_points
    worst, slowest_ms = result.worst_class, result.fallback.slow_ms if result.fallback else pruned.latency_ms
    return {
        "speedup": there.asked_speedup(result.target) if there else result.asked_speedup.low,
        "latency_ms": there.predicted_latency_ms if there else slowest_ms,
        "max_drop": result.drop_points.measured,
        "max_class_drop": round(worst.dense_accuracy - worst.pruned_accuracy, 9) if worst else 0.0,
        "budget": len(plan.attention) + len(plan.gelu),
        "max_size_mb": pruned.size_bytes / BYTES_PER_MB,
        "fewer_params": 100 * (1 - pruned.params / dense.params),
    }


def _warnings(result: Result) -> Iterator[str]:
    target, drop, speedup = result.target, result.drop_points, result.asked_speedup
    assert drop and speedup and result.images
    if drop.measured > HEAVY_LOSS_POINTS:
        yield f"The model lost {drop.measured:.1f} points, measured. Check that it is still of use."
    if target.max_drop is not None and drop.low <= target.max_drop < drop.high:
        needed = f"about {result.images_needed:,}" if result.images_needed else "no number of"
        yield (
            f"Not sure: the 95% interval of the points lost, {drop.low:z.2f} to {drop.high:z.2f}, reaches "
            f"past the limit of {target.max_drop:g}. {result.images.test:,} test images are too few to tell; "
            f"{needed} such images would do."
        )
    if target.speedup and not result.on_target and speedup.low < target.speedup <= speedup.high:
        yield (
            f"Not sure: the 95% interval of the speed-up, {speedup.low:.2f}x to {speedup.high:.2f}x, reaches "
            f"past the limit of {target.speedup:g}x. A quieter machine would tell."
        )


def _changes(result: Result, config: Config) -> dict[str, Any]:
    """The flags to change. A missed limit gets the figure in reach, and a drop more time or less speed."""
    target, figures, changes = result.target, measured_figures(result), dict[str, Any]()
    gain = 1.0
    if "max_drop" in result.missed and target.max_drop is not None:
        if result.baseline(result.found_by):
            # It kept the limit on the selection images, and so would be delivered again.
            changes["max_drop"] = math.ceil(10 * figures["max_drop"]) / 10
        elif figures["max_drop"] - target.max_drop > POINTS_FROM_MORE_TIME and (
            target.speedup or target.latency_ms
        ):
            over_free = result.speedup_over_best or result.speedup
            gain = 1 / math.sqrt(max(over_free.measured if over_free else 1, 1))
        elif config.time_limit:
            changes["time_limit"] = 2 * config.time_limit
        else:
            changes["epochs"] = max(2 * config.most_epochs, 1)
    if target.speedup and (gain != 1 or "speedup" in result.missed):
        changes["speedup"] = max(
            math.floor(20 * min(figures["speedup"], target.speedup) * gain / SLACK) / 20, 1
        )
    if target.latency_ms and (gain != 1 or "latency_ms" in result.missed):
        changes["latency_ms"] = float(f"{SLACK * max(figures['latency_ms'], target.latency_ms) / gain:.3g}")
    if "max_class_drop" in result.missed and not changes:
        changes["max_class_drop"] = math.ceil(figures["max_class_drop"])
    if "max_size_mb" in result.missed:
        changes["max_size_mb"] = float(f"{SLACK * figures['max_size_mb']:.3g}")
    if "fewer_params" in result.missed:
        changes["fewer_params"] = max(math.floor(figures["fewer_params"]), 1)
    return changes | ({"budget": figures["budget"]} if "budget" in result.missed else {})


def _command(config: Config, changes: dict[str, Any]) -> str:
    has_objects = config.in_memory_model or config.in_memory_data or config.in_memory_transform
    has_code = config.metric == "custom" or any(each.startswith(OWN_SEARCHER) for each in config.searchers)
    if has_objects or has_code:
        return "the same call with " + ", ".join(f"{name}={value:g}" for name, value in changes.items())
    defaults = Config.of({"optimize": config.optimize, "env": config.env})
    usual_env = Config.of({"optimize": config.optimize}).env
    words = ["vitprune", "optimize" if config.optimize else "run"]
    for name in (each.name for each in fields(Config) if each.name not in NOT_REPEATED):
        value = changes.get(name, getattr(config, name))
        if value != (usual_env if name == "env" else getattr(defaults, name)):
            words += [flag(name), *_arguments(name, value)]
    return without_password(shlex.join(words))


def _arguments(name: str, value: Any) -> list[str]:
    if value is True:
        return []
    if isinstance(value, dict):
        return [f"{key}={each!r}" for key, each in value.items()]
    if name in ("levers", "compare"):
        return [",".join(value) or "none"]
    values = value if isinstance(value, tuple) else [value]
    return [f"{each:g}" if isinstance(each, float) else str(each) for each in values]
