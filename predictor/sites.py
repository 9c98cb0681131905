"""MAP with a term for each site, so that it matters which layers go and not only how many."""

from dataclasses import dataclass

import numpy as np

from vitprune.core.plan import Floats, Masks
from vitprune.predictor.polynomial import Polynomial, monomials, removed_counts


@dataclass(frozen=True)
class SitePredictor:
    counts: Polynomial
    site_points: Floats

    def accuracy(self, masks: Masks) -> Floats:
        return np.clip(self.counts.at(*removed_counts(masks)) - masks @ self.site_points, 0, 100)


def fit_sites(masks: Masks, accuracy: Floats, dense_accuracy: float) -> SitePredictor:
    depth = masks.shape[1] // 2
    drop = dense_accuracy - accuracy
    at_dense = monomials(0, 0, depth, 2)
    design = np.hstack([(monomials(*removed_counts(masks), depth, 2) - at_dense)[:, 1:], masks])
    weights = 1 / (np.abs(drop) + 1)
    ridge = np.diag([1e-3] * 5 + [0.05] * 2 * depth)
    solution = np.linalg.lstsq(
        np.vstack([design * weights[:, None], ridge]), np.concatenate([drop * weights, np.zeros(len(ridge))])
    )[0]
    coefficients = np.concatenate([[dense_accuracy + solution[:5].sum()], -solution[:5]])
    return SitePredictor(Polynomial(depth, 2, coefficients), solution[5:])
