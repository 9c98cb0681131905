"""MAP's plane with terms for each site and for neighbouring cuts, so that it matters which layers go."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks
from vitprune.predictor.sites.error_curve import ErrorCurve
from vitprune.predictor.sites.surface import as_percentage

# In typical distances of one site. Past a few of those, a sample's noise grows in step with its distance.
NOISE, STEADY_DISTANCE = 0.3, 3.0
# A related model's weights are trusted to about this share of their size.
BORROWED_STD = 0.5


class Observations(NamedTuple):
    masks: Masks
    distances: Floats
    collapsed: Masks


class Gaussian(NamedTuple):
    """A Gaussian over the weights of `_terms`."""

    weights: Floats
    covariance: Floats


@dataclass(frozen=True)
class SitePredictor:
    """A Bayesian linear regression of the distance from the dense model.

    Under a setting, which is `offset` away already, the accuracy falls by what the sites lose on top of it.
    """

    posterior: Gaussian
    curve: ErrorCurve
    offset: float = 0.0

    reach = 2

    @property
    def setting_points(self) -> float:
        return self.curve.dense_accuracy - float(self.curve.accuracy(np.array(self.offset)))

    def points(self, masks: Masks) -> Floats:
        return -(_terms(masks) @ self.posterior.weights)

    def accuracy(self, masks: Masks) -> Floats:
        return as_percentage(self.curve.accuracy(self.offset - self.points(masks)) + self.setting_points)

    def uncertainty(self, masks: Masks) -> Floats:
        terms = _terms(masks)
        return np.sqrt(((terms @ self.posterior.covariance) * terms).sum(axis=-1).clip(min=0))


def fit_sites(observations: Observations) -> Gaussian:
    masks, distances, _ = observations
    cut, sites = masks.any(axis=-1), masks.shape[1]
    unit = _typical(distances[cut] / masks[cut].sum(axis=-1))
    # A site with a great error in every sample may have a great weight.
    least = np.where(masks, distances[:, None], np.inf).min(axis=0)
    spreads = np.full(_terms(masks).shape[-1], unit)
    spreads[:sites] = np.where(np.isfinite(least), least, unit).clip(min=unit)
    # Sites of one kind share a part of their weight, which is MAP's slope for that kind.
    covariance, kinds = np.diag(spreads**2), np.arange(sites) % 2
    covariance[:sites, :sites] += unit**2 * (kinds[:, None] == kinds)
    return _update(Gaussian(np.zeros(len(spreads)), covariance), observations, unit)


def correct_sites(borrowed: Gaussian, observations: Observations) -> Gaussian:
    """Another model's weights, scaled to the distances measured on this one, and then fitted to them."""
    expected, measured = (_terms(observations.masks) @ borrowed.weights).sum(), observations.distances.sum()
    weights = borrowed.weights * (measured / expected if min(measured, expected) > 0 else 1)
    unit = _typical(weights)
    return _update(
        Gaussian(weights, np.diag((BORROWED_STD * np.abs(weights).clip(min=unit)) ** 2)),
        observations,
        unit,
    )


def _terms(masks: Masks) -> Floats:
    """The sites; whether any goes; and the neighbours that go together, with no layer between to make up."""
    rows = (masks, masks[ATTENTION_SITES], masks[GELU_SITES])
    neighbours = [(row[..., 1:] & row[..., :-1]).sum(axis=-1) for row in rows]
    return np.concatenate([masks, np.stack([masks.any(axis=-1), *neighbours], axis=-1)], axis=-1, dtype=float)


def _typical(distances: Floats) -> float:
    return max(float(np.median(np.abs(distances))), 1e-6) if len(distances) else 1.0


def _update(prior: Gaussian, observations: Observations, unit: float) -> Gaussian:
    """The posterior. A collapsed model's sample is a lower bound, and counts only where less is expected."""
    terms, distances = _terms(observations.masks), observations.distances
    noise = NOISE * np.maximum(distances / STEADY_DISTANCE, unit)

    def updated(posterior: Gaussian, used: Masks) -> Gaussian:
        rows, (weights, covariance) = terms[used], posterior
        gain = np.linalg.solve(rows @ covariance @ rows.T + np.diag(noise[used] ** 2), rows @ covariance).T
        return Gaussian(
            weights + gain @ (distances[used] - rows @ weights), covariance - gain @ rows @ covariance
        )

    intact = updated(prior, ~observations.collapsed)
    return updated(intact, observations.collapsed & (terms @ intact.weights < distances))
