"""MAP with a term for each site, so that it matters which layers go and not only how many."""

from dataclasses import dataclass

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.predictor.polynomial import removed_counts
from vitprune.predictor.surface import Surface, as_percentage

# In samples. A site measured alone costs more than it does among others, so its term is held back.
SHRINKAGE = 0.5


@dataclass(frozen=True)
class SitePredictor:
    """`site_points` is how much more each site loses than MAP expects of its kind."""

    counts: Surface
    site_points: Floats

    def accuracy(self, masks: Masks) -> Floats:
        return as_percentage(self.counts.table[removed_counts(masks)] - masks @ self.site_points)


def fit_sites(counts: Surface, masks: Masks, accuracy: Floats) -> SitePredictor:
    """A ridge regression on what MAP leaves unexplained.

    Where MAP has run below 0, a model can get no worse, and the gap would pass for a merit of its sites.
    """
    expected = counts.table[removed_counts(masks)]
    on_scale = expected > 0
    design, unexplained = masks[on_scale].astype(float), (expected - accuracy)[on_scale]
    gram = design.T @ design + SHRINKAGE * np.eye(design.shape[1])
    return SitePredictor(counts, np.linalg.solve(gram, design.T @ unexplained))
