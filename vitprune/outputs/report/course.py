"""The sections on the course of a run: every model that it measured, and where its time went."""

from vitprune.outputs import wording
from vitprune.outputs.report.markup import Section, based, number, remark, table
from vitprune.outputs.report.run import RunRecord
from vitprune.outputs.report.scatter import Series, scatter


def trade_off(run: RunRecord) -> Section | None:
    """Plots the accuracy of every baseline and step against its latency."""
    result = run.result
    if not (result.dense and (result.baselines or result.steps)) or result.on_target:
        return None
    baselines = [
        (each.latency_ms, each.accuracy - result.baselines[0].accuracy, wording.conversion_name(each))
        for each in result.baselines
    ]
    steps = {
        each: (result.dense.latency_ms / each.speedup, -each.drop_points, f"Step {each.number}: {each.plan}")
        for each in result.steps
    }
    series = [
        Series("dense", "Free conversions", baselines),
        Series("delivered", "Steps that keep the limit", [steps[each] for each in steps if each.passes]),
        Series("rival", "Other steps", [steps[each] for each in steps if not each.passes]),
    ]
    plot = scatter(
        series,
        "Latency in ms, measured",
        f"Points of {run.metric} above the dense model",
        result.target.latency_ms,
    )
    return Section(
        "trade-off", "Accuracy against latency", [remark("Measured on the validation images."), plot]
    )


def time_spent(run: RunRecord) -> Section | None:
    """Lists the minutes of each stage."""
    seconds = run.result.seconds
    if not seconds.total:
        return None
    stages = {
        "Loading": seconds.load,
        "Baselines": seconds.baselines,
        "Profile": seconds.profile,
        "Search": seconds.search,
        "Finetuning": seconds.finetune,
        "The teacher's outputs, and measuring the finetuned models"
        if seconds.finetune
        else "Recovery": seconds.compress - seconds.finetune,
        "Verification": seconds.verify,
    }
    rows = [
        (name, number(each / 60, "", 1), f"{each / seconds.total:.0%}")
        for name, each in stages.items()
        if each
    ]
    return Section(
        "time", "Where the time went", [table(("Stage", based("Minutes", "measured"), "Share"), rows)]
    )
