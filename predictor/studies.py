"""The studies of MAP that need only its samples."""

from dataclasses import replace

import numpy as np

from vitprune.core.analysis import BorrowedSplit, DegreeStudy, MapSamples, StabilityStudy, TransferStudy
from vitprune.predictor.polynomial import fit_map, fit_maps

# As published: points of noise, their bound, and the number of refits.
NOISE_POINTS, MAX_NOISE_POINTS, REFITS = 0.1, 0.5, 500


def degree_study(samples: MapSamples) -> DegreeStudy:
    polynomial = fit_map(*samples)
    return DegreeStudy(len(samples.accuracy), polynomial.degree, polynomial.validation)


def stability_study(samples: MapSamples, budget: int, seed: int) -> StabilityStudy:
    """Each refit chooses its degree anew."""
    clean = fit_map(*samples).best_split(budget)
    noise = np.random.default_rng(seed).normal(0, NOISE_POINTS, (REFITS, len(samples.accuracy)))
    noisy = samples.accuracy + noise.clip(-MAX_NOISE_POINTS, MAX_NOISE_POINTS)
    refits = fit_maps(samples.attention_removed, samples.gelu_removed, noisy, samples.depth)
    moves = [abs(refit.best_split(budget).attention - clean.attention) for refit in refits]
    shares = 100 * np.bincount(moves, minlength=3) / REFITS
    return StabilityStudy(budget, clean.attention, clean.gelu, tuple(shares.tolist()))


def transfer_study(samples: MapSamples, others: MapSamples, source: str) -> TransferStudy:
    """MAP reads shares of the layers, so the other model may have another depth."""
    own, borrowed = fit_map(*samples), replace(fit_map(*others), depth=samples.depth)
    splits = []
    for budget in range(1, samples.depth + 1):
        ours, theirs = own.best_split(budget), borrowed.best_split(budget)
        loss_points = ours.predicted_accuracy - float(own.at(theirs.attention, theirs.gelu))
        splits.append(BorrowedSplit(budget, ours.attention, theirs.attention, max(loss_points, 0.0)))
    return TransferStudy(source, tuple(splits))
