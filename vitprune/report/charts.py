"""The report's charts, each as the address of an image that lies inside the page."""

import base64
import io

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from vitprune.report import figures
from vitprune.report.record import RunRecord


def embedded(figure: Figure) -> str:
    """Returns a figure as a `data:` address."""
    figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def trade_off(run: RunRecord) -> Figure:
    """Plots the accuracy of every baseline and step against its latency."""
    result, figure = run.result, Figure(figsize=(7, 4), layout="constrained")
    assert result.dense
    axes = figure.subplots()
    if baselines := result.baselines:
        gains = [each.accuracy - baselines[0].accuracy for each in baselines]
        axes.scatter(
            [each.latency_ms for each in baselines], gains, c="C7", marker="s", label="free conversions"
        )
    for passes, label, colour in ((True, "steps that keep the limit", "C2"), (False, "other steps", "C3")):
        steps = [each for each in result.steps if each.passes == passes]
        points = [(result.dense.latency_ms / each.delivered_speedup, -each.drop_points) for each in steps]
        if points:
            axes.scatter([x for x, _ in points], [y for _, y in points], c=colour, label=label)
        for step, point in zip(steps, points, strict=True):
            axes.annotate(str(step.number), point, (4, 4), textcoords="offset points")
    if result.target.latency_ms:
        axes.axvline(result.target.latency_ms, c="black", ls="--", label="target")
    axes.set(xscale="log", xlabel="measured latency (ms)", ylabel=f"points of {run.metric} above dense")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.legend()
    return figure


def front(run: RunRecord) -> Figure:
    """Plots the searchers' predicted plans, beside the dense and the delivered model as measured."""
    result = run.result
    figure = figures.front(
        result.front, result.searchers, result.predicted_dense_accuracy * result.may_be_seen
    )
    (axes,) = figure.axes
    if result.speedup and result.dense and result.pruned:
        zero = result.dense.accuracy * result.may_be_seen
        axes.plot(1, result.dense.accuracy - zero, "ks", label="dense, measured")
        axes.plot(result.speedup.measured, result.pruned.accuracy - zero, "go", label="delivered, measured")
    if result.target.speedup and not result.target.relative_to:
        axes.axvline(result.target.speedup, c="black", ls="--", label="target")
    axes.legend()
    return figure


def map_surface(run: RunRecord) -> Figure:
    """Plots MAP's predicted accuracy for each count of sites, with the counts of the chosen plan."""
    assert run.profile and run.map_accuracy is not None
    samples = run.profile.trained_walks or [each for each in run.profile.samples if each.origin != "site"]
    figure = figures.map_surface(run.map_accuracy, samples, run.map_accuracy[0, 0] * run.result.may_be_seen)
    if (plan := run.result.plan) is not None:
        figure.axes[0].plot(len(plan.gelu), len(plan.attention), "r*", ms=14, label="chosen plan")
        figure.axes[0].legend(loc="upper right")
    return figure
