"""Pictures of the MAP surface and of a plan."""

from collections.abc import Sequence

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.core.profile import Profile, Sample
from vitprune.core.result import FrontPoint, SearcherResult

KEPT_COLOUR, REMOVED_COLOUR = "#2f6f9f", "#e8e8e8"


def map_surface(accuracy: Floats, samples: Sequence[Sample], dense: float = 0) -> Figure:
    """Plots the `accuracy` for each number of attention layers and of GELUs removed, less any `dense` one."""
    figure = Figure(figsize=(6, 4.8), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(accuracy - dense, origin="lower"), label=_accuracy_label(dense))
    counts = np.reshape([(len(each.plan.gelu), len(each.plan.attention)) for each in samples], (-1, 2))
    axes.scatter(counts[:, 0], counts[:, 1], s=18, c="white", edgecolors="black", label="measured plans")
    axes.set(title="MAP", xlabel="GELUs removed", ylabel="attention layers removed")
    axes.legend(loc="upper right")
    return figure


def front(points: Sequence[FrontPoint], searchers: Sequence[SearcherResult], dense: float = 0) -> Figure:
    """Plots the first searcher's front and each searcher's plan, less any `dense` accuracy."""
    figure = Figure(figsize=(6, 4.2), layout="constrained")
    axes = figure.subplots()
    speedups, accuracies = zip(
        *((each.speedup, each.predicted_accuracy - dense) for each in points), strict=True
    )
    axes.step(speedups, accuracies, ".-", c=KEPT_COLOUR, label=f"{searchers[0].name}'s front")
    for each in searchers:
        axes.scatter(each.speedup, each.predicted_accuracy - dense, marker="x", zorder=3, label=each.name)
    axes.set(xlabel="predicted speed-up", ylabel=_accuracy_label(dense))
    axes.legend()
    return figure


def _accuracy_label(dense: float) -> str:
    return "predicted points above the dense model" if dense else "predicted accuracy (%)"


def plan_picture(plan: Plan, depth: int) -> Figure:
    removed = plan.mask(depth).reshape(depth, 2).T
    figure = Figure(figsize=(1.6 + 0.6 * depth, 2), layout="constrained")
    axes = figure.subplots()
    colours = ListedColormap([KEPT_COLOUR, REMOVED_COLOUR])
    axes.pcolormesh(range(depth), range(2), removed, cmap=colours, vmin=0, vmax=1, edgecolors="white", lw=3)
    for (kind, block), gone in np.ndenumerate(removed):
        axes.text(
            block, kind, "cut" if gone else "kept", ha="center", va="center", c="black" if gone else "white"
        )
    axes.set(
        title="The delivered plan",
        xlabel="block",
        xticks=range(depth),
        yticks=range(2),
        yticklabels=("attention", "GELU"),
    )
    axes.invert_yaxis()
    return figure


def layer_picture(plan: Plan, profile: Profile) -> Figure:
    """Each layer's share of its outputs, in the colour of its precision."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, widths = figure.subplots(), plan.widths or {}
    dropped = {
        group.name: 1.0 if group.is_removed_by(plan) else 1 - widths.get(group.name, full) / full
        for group in profile.groups
        for full in group.widths[:1]
    }
    for precision in PRECISIONS:
        kept = {
            place: 1 - sum(share * dropped[name] for name, share in layer.writes.items())
            for place, layer in enumerate(profile.layers)
            if plan.precision_of(layer.name, layer.is_convolution) == precision
        }
        if kept:
            axes.bar(list(kept), list(kept.values()), label=precision)
    axes.set(title="The delivered plan", xlabel="layer", ylabel="share of the outputs kept")
    figure.legend(loc="outside right upper")
    return figure
