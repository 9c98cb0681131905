"""A plot for each of `vitprune analyze`'s studies, and for the leaderboard."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vitprune.core.analysis import (
    KIND_NAMES,
    Criterion,
    DegreeStudy,
    GradientStudy,
    RecoveryStudy,
    StabilityStudy,
    TransferStudy,
)
from vitprune.core.leaderboard import Leaderboard


def study_figure(name: str, study: object, source: str) -> Figure:
    figure = Figure(figsize=(10 if name == "recovery" else 6, 4), layout="constrained")
    figure.suptitle(source, fontsize="medium", parse_math=False)
    PLOTS[name](figure, study)
    return figure


def leaderboard_figure(board: Leaderboard) -> Figure:
    """Plots each searcher's regret against its evaluations, with a panel for each table."""
    figure = Figure(figsize=(1.5 + 3.7 * len(board.tables), 4), layout="constrained")
    panels = figure.subplots(1, len(board.tables), sharey=True, squeeze=False)[0]
    for axes, table in zip(panels, board.tables, strict=True):
        for standing in table.standings:
            mean, low, high = np.array(
                [(each.measured, each.low, each.high) for each in standing.regret_percent]
            ).T
            evaluations = np.arange(len(mean)) + 1
            axes.plot(evaluations, mean, label=standing.searcher)
            axes.fill_between(evaluations, low.clip(min=0), high, alpha=0.15)
        axes.set(title=f"{table.table}, {table.plans:,} plans", xlabel="real evaluations")
        axes.set_yscale("symlog", linthresh=1)
        axes.yaxis.set_major_formatter("{x:g}")
    panels[0].set(ylabel="error above the best plan's (%)", ylim=(0, None))
    figure.suptitle(f"Measured true regret over {board.flags.seeds} seeds, with 95% intervals")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def _degree(figure: Figure, study: DegreeStudy) -> None:
    axes, errors = figure.subplots(), study.errors
    series = {"MAE": [each.mae for each in errors], "RMSE": [each.rmse for each in errors]}
    _bars(axes, [each.degree for each in errors], series)
    axes.set(title=f"MAP takes degree {study.chosen}", xlabel="degree", ylabel="leave-two-out error (points)")


def _stability(figure: Figure, study: StabilityStudy) -> None:
    axes = figure.subplots()
    _bars(axes, range(len(study.layers_moved)), {"": study.layers_moved})
    title = f"MAP's split of {study.budget} sites under noise"
    axes.set(title=title, xlabel="layers that the split moves", ylabel="refits (%)")


def _transfer(figure: Figure, study: TransferStudy) -> None:
    axes, budgets = figure.subplots(), [split.budget for split in study.splits]
    axes.plot(budgets, [split.own_attention for split in study.splits], "o-", label="its own MAP")
    axes.plot(budgets, [split.borrowed_attention for split in study.splits], "s--", label="the borrowed MAP")
    axes.set(title="Predicted best splits", xlabel="sites removed", ylabel="attention layers among them")
    axes.legend()


def _gradients(figure: Figure, study: GradientStudy) -> None:
    axes = figure.subplots()
    axes.semilogy(study.attention, "o-", label="attention")
    axes.semilogy(study.gelu, "s-", label="GELU")
    axes.set(title="Gradient disparity", xlabel="block", ylabel="measured gradient at the mask")
    axes.legend()


def _recovery(figure: Figure, study: RecoveryStudy) -> None:
    each_site, last_block = figure.subplots(1, 2)
    for index, (kind, name) in enumerate(KIND_NAMES.items()):
        sites, colour = [site for site in study.sites if site.kind == kind], f"C{index}"
        each_site.plot(np.array([site.cut for site in sites], float), "x:", c=colour, label=f"{name}, cut")
        each_site.plot([site.repaired for site in sites], "o-", c=colour, label=f"{name}, repaired")
    each_site.set(title="Each site alone", xlabel="block", ylabel="measured accuracy (%)", ylim=(0, 105))
    each_site.legend()
    steps = {
        KIND_NAMES[site.kind]: [site.cut, site.cut_and_finetuned, site.repaired, site.repaired_and_finetuned]
        for site in study.last_block
    }
    last_block.axhline(study.dense, c="grey", lw=1, label="dense")
    _bars(last_block, ["cut", "cut,\nfinetuned", "repaired", "repaired,\nfinetuned"], steps)
    last_block.set(title=f"The last block, with {study.epochs:g} epochs", ylim=(0, 105))
    last_block.legend(loc="lower right")


def _criteria(figure: Figure, study: Sequence[Criterion]) -> None:
    axes = figure.subplots()
    _bars(axes, [each.name for each in study], {"": [each.accuracy for each in study]})
    axes.set(title="Which sites go", xlabel="criterion", ylabel="measured accuracy after a quick repair (%)")


def _bars(axes: Axes, ticks: Sequence[object], series: Mapping[str, Sequence[float | None]]) -> None:
    width = 0.8 / len(series)
    for index, (label, heights) in enumerate(series.items()):
        places = np.arange(len(ticks)) + (index - (len(series) - 1) / 2) * width
        axes.bar_label(
            axes.bar(places, np.array(heights, float), width, label=label), fmt="%.3g", fontsize="small"
        )
    axes.set_xticks(range(len(ticks)), [str(tick) for tick in ticks])
    if len(series) > 1:
        axes.legend()


PLOTS: dict[str, Callable[[Figure, Any], None]] = {
    "degree": _degree,
    "stability": _stability,
    "transfer": _transfer,
    "gradients": _gradients,
    "recovery": _recovery,
    "criteria": _criteria,
}
