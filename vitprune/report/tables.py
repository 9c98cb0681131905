"""The tables of a result, which the terminal, the report and the model card each draw in their own way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vitprune.core.result import Result
from vitprune.core.sequence import best_step
from vitprune.core.target import BYTES_PER_MB
from vitprune.report import wording

# The heading of the only column that is aligned left and wrapped, beside the first.
PLAN = "plan"


@dataclass(frozen=True)
class Table:
    """A table of plain text. Its title or its headers say whether its figures are measured or predicted."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def baselines(result: Result) -> Table | None:
    """Returns the table of the free conversions, if the run measured them."""
    if not result.baselines:
        return None
    given, shows_accuracy = result.baselines[0], not result.may_be_seen
    rows = [
        (
            wording.conversion_name(each) + " (best)" * (each.name == result.best_baseline),
            scaled(each.latency_ms, " ms"),
            number(each.speedup, "x"),
            *[number(each.accuracy, "%")] * shows_accuracy,
            number(given.accuracy - each.accuracy),
        )
        for each in result.baselines
    ]
    title = f"What you get for free, measured on the first {given.images:,} validation images"
    title += (
        f", and timed on {given.timed_on}" if given.timed_on else ", and timed again" * bool(result.pruned)
    )
    metric = wording.metric_name(given.metric or result.metric)
    return Table(
        title, ("conversion", "latency", "speed-up", *[metric] * shows_accuracy, "points lost"), rows
    )


def models(result: Result) -> Table | None:
    """Returns the table of the dense and the delivered model, if the run tested them."""
    dense, pruned = result.dense, result.pruned
    if not (dense and pruned):
        return None
    names = ("dense, same runtime", "delivered") if result.baselines else ("dense", "pruned")
    has_tail = bool(dense.latency_p95_ms or pruned.latency_p95_ms)
    rows = [
        (
            name,
            wording.accuracy(result, model.accuracy, dense.accuracy),
            number(model.agreement, "%"),
            scaled(model.latency_ms, " ms"),
            *[scaled(model.latency_p95_ms, " ms")] * has_tail,
            scaled(model.params, " M", 1e6),
            scaled(model.macs, " G", 1e9),
            scaled(model.size_bytes, " MB", BYTES_PER_MB),
        )
        for name, model in zip(names, (dense, pruned), strict=True)
    ]
    images = f"{result.images.test:,}" if result.images else "the"
    metric = "accuracy" if result.metric in ("top1", "agreement") else wording.metric_name(result.metric)
    scores = (wording.accuracy_heading(result, metric), "agreement")
    headers = ("model", *scores, "latency", *["p95"] * has_tail, "parameters", "MACs", "size")
    return Table(f"Measured on {images} test images ({result.deployment})", headers, rows)


def steps(result: Result) -> Table | None:
    """Returns the table of the finetuned models that the run could have delivered, if it made any."""
    if not result.steps:
        return None
    delivered = best_step([each for each in result.steps if each.plan == result.plan])
    rows = [
        (
            str(step.number) + " (delivered)" * (step is delivered),
            number(step.delivered_speedup, "x"),
            number(step.drop_points),
            number(step.bound_points),
            wording.step_verdict(step, result.target),
            wording.plan_in_brief(step.plan)
            + (f"; falls back on {step.passed_share:.0%}" if step.pair_speedup else ""),
        )
        for step in result.steps
    ]
    # Only the verdict times a pair as one file.
    has_pairs = any(each.pair_speedup for each in result.steps)
    source = "predicted" if result.on_target or has_pairs else "measured"
    title = (
        f"Steps: speed {source} over the dense float model, "
        f"and points measured on {result.steps[0].images:,} validation images"
    )
    title += "" if has_pairs else ". To export another, use vitprune export --pick STEP"
    return Table(title, ("step", "speed-up", "points lost", "at most (90%)", "limit", PLAN), rows)


def searchers(result: Result) -> Table | None:
    """Returns the table of each searcher's best plan, if the run searched."""
    if not result.searchers:
        return None
    rows = [
        (
            searcher.name,
            wording.accuracy(result, searcher.predicted_accuracy, result.predicted_dense_accuracy),
            wording.accuracy(result, searcher.selection_accuracy, result.selection_accuracy),
            number(searcher.speedup, "x"),
            number(searcher.measured_speedup, "x"),
            str(searcher.evaluations),
            f"{searcher.seconds:.0f}",
            wording.plan_in_brief(searcher.plan),
        )
        for searcher in result.searchers
    ]
    figures = (wording.accuracy_heading(result), "speed-up")
    headers = [f"{basis}\n{figure}" for figure in figures for basis in ("predicted", "measured")]
    images = wording.validation_images(result)
    title = f"Searchers, before finetuning: on {images}, and over the dense float model"
    return Table(title, ("searcher", *headers, "plans\nmeasured", "seconds", PLAN), rows)


def number(value: float | None, unit: str = "", digits: int = 2) -> str:
    """Returns a figure with its unit, or a dash if there is none."""
    return "-" if value is None else f"{value:z.{digits}f}{unit}"


def scaled(value: float | None, unit: str, scale: float = 1) -> str:
    """Returns a figure with two decimals, or with as many as show two digits of a small one."""
    if value is None:
        return number(None)
    return number(value / scale, unit, max(2, 1 - math.floor(math.log10(value / scale or 1))))
