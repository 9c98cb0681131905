"""MAP, the Model Accuracy Predictor of BoundaryDPT: a polynomial in the shares of layers that remain."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from vitprune.core.errors import InputError
from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks

DEGREES = (1, 2, 3, 4)
# Leaving two out of fewer samples leaves nothing to draw a line through.
MIN_SAMPLES_TO_VALIDATE = 4


@dataclass(frozen=True)
class FoldErrors:
    degree: int
    mae: float
    rmse: float


@dataclass(frozen=True)
class Split:
    attention: int
    gelu: int
    predicted_accuracy: float


@dataclass(frozen=True)
class Polynomial:
    """Coefficients of 1, a, t, a², at, t², ..., for the retained shares of attention (a) and GELUs (t)."""

    depth: int
    degree: int
    coefficients: Floats
    validation: tuple[FoldErrors, ...] = ()

    def at(self, attention_removed: ArrayLike, gelu_removed: ArrayLike) -> Floats:
        return monomials(attention_removed, gelu_removed, self.depth, self.degree) @ self.coefficients

    def best_split(self, budget: int) -> Split:
        """MAP enumeration: the best of all ways to share `budget` removals between the two kinds."""
        if not 0 <= budget <= 2 * self.depth:
            raise InputError(f"--budget must be 0 to {2 * self.depth} for {self.depth} layers, not {budget}.")
        attention = np.arange(max(0, budget - self.depth), min(budget, self.depth) + 1)
        accuracy = self.at(attention, budget - attention)
        best = int(attention[accuracy.argmax()])
        return Split(best, budget - best, float(accuracy.max()))


def removed_counts(masks: Masks) -> tuple[np.ndarray, np.ndarray]:
    return masks[ATTENTION_SITES].sum(axis=-1), masks[GELU_SITES].sum(axis=-1)


def monomials(attention_removed: ArrayLike, gelu_removed: ArrayLike, depth: int, degree: int) -> Floats:
    a, t = 1 - np.asarray(attention_removed) / depth, 1 - np.asarray(gelu_removed) / depth
    terms = [a ** (total - power) * t**power for total in range(degree + 1) for power in range(total + 1)]
    return np.stack(terms, axis=-1)


def fit_map(
    attention_removed: ArrayLike, gelu_removed: ArrayLike, accuracy: ArrayLike, depth: int
) -> Polynomial:
    """The least-squares fit, at the degree with the least leave-two-out RMSE."""
    observed = np.asarray(accuracy, dtype=float)
    designs = {degree: monomials(attention_removed, gelu_removed, depth, degree) for degree in DEGREES}
    validation: tuple[FoldErrors, ...] = ()
    if len(observed) >= MIN_SAMPLES_TO_VALIDATE:
        validation = tuple(_leave_two_out(degree, design, observed) for degree, design in designs.items())
    # Rounding lets the lowest of several exact fits win.
    degree = min(validation, key=lambda errors: round(errors.rmse, 8)).degree if validation else 1
    return Polynomial(depth, degree, np.linalg.lstsq(designs[degree], observed)[0], validation)


def _leave_two_out(degree: int, design: Floats, observed: Floats) -> FoldErrors:
    errors = []
    for pair in map(list, combinations(range(len(observed)), 2)):
        coefficients = np.linalg.lstsq(np.delete(design, pair, axis=0), np.delete(observed, pair))[0]
        errors.append(design[pair] @ coefficients - observed[pair])
    return FoldErrors(degree, float(np.abs(errors).mean()), float(np.sqrt(np.square(errors).mean())))
