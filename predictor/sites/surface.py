"""MAP over every pair of counts, bounded where no sample supports it."""

from dataclasses import dataclass

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.predictor.sites.polynomial import Polynomial, removed_counts


@dataclass(frozen=True)
class Surface:
    """MAP as a `table` of the predicted accuracy, by the number of attention layers and of GELUs removed."""

    table: Floats

    reach = 0

    def points(self, masks: Masks) -> Floats:
        return self.table[removed_counts(masks)]

    def accuracy(self, masks: Masks) -> Floats:
        return as_percentage(self.points(masks))

    def uncertainty(self, masks: Masks) -> Floats:
        return np.zeros(masks.shape[:-1])


def as_percentage(points: Floats) -> Floats:
    """The points, clipped. Below 1 they only near 0, since a flat floor would give a search no gradient."""
    return np.where(points < 1, 1 / (2 - np.minimum(points, 1)), np.minimum(points, 100))


def bounded_surface(
    polynomial: Polynomial, attention_sampled: np.ndarray, gelu_sampled: np.ndarray
) -> Surface:
    """The polynomial, lowered where it bends upward, where a search would remove everything.

    No removal gains accuracy. Past the samples' greatest count of either kind or of both together,
    each costs at least half of the cheaper kind's mean step.
    """
    side = polynomial.depth + 1
    table = polynomial.at(*np.mgrid[:side, :side])
    most_attention, most_gelu = attention_sampled.max(), gelu_sampled.max()
    most_sites = (attention_sampled + gelu_sampled).max()
    least_step = min(_mean_step(table[: most_attention + 1, 0]), _mean_step(table[0, : most_gelu + 1])) / 2
    for attention, gelu in np.ndindex(table.shape):
        is_beyond = attention > most_attention or gelu > most_gelu or attention + gelu > most_sites
        before = [*table[:attention, gelu], *table[attention, :gelu], np.inf]
        table[attention, gelu] = min(table[attention, gelu], min(before) - is_beyond * least_step)
    return Surface(table)


def _mean_step(walk: Floats) -> float:
    return float(walk[0] - walk.min()) / max(len(walk) - 1, 1)
