"""MAP, the Model Accuracy Predictor of BoundaryDPT: a polynomial in the shares of layers that remain."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from vitprune.core.analysis import FoldErrors, MapSamples
from vitprune.core.errors import InputError
from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Floats, Masks

DEGREES = (1, 2, 3, 4)
# Leaving two out of fewer samples leaves nothing to draw a line through.
MIN_SAMPLES_TO_VALIDATE = 4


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
    return fit_maps(attention_removed, gelu_removed, np.asarray(accuracy, dtype=float)[None], depth)[0]


def fit_maps(
    attention_removed: ArrayLike, gelu_removed: ArrayLike, accuracies: Floats, depth: int
) -> list[Polynomial]:
    """A fit for each row of accuracies, at little more than the cost of one."""
    designs = {degree: monomials(attention_removed, gelu_removed, depth, degree) for degree in DEGREES}
    validations: list[tuple[FoldErrors, ...]] = [()] * len(accuracies)
    if accuracies.shape[1] >= MIN_SAMPLES_TO_VALIDATE:
        by_degree = (_leave_two_out(degree, design, accuracies.T) for degree, design in designs.items())
        validations = list(zip(*by_degree, strict=True))
    fits = []
    for observed, validation in zip(accuracies, validations, strict=True):
        # Rounding lets the lowest of several exact fits win.
        degree = min(validation, key=lambda errors: round(errors.rmse, 8)).degree if validation else 1
        fits.append(Polynomial(depth, degree, np.linalg.lstsq(designs[degree], observed)[0], validation))
    return fits


def check_enough(samples: MapSamples, source: object) -> None:
    both_kinds = samples.attention_removed.any() and samples.gelu_removed.any()
    if len(samples.accuracy) < MIN_SAMPLES_TO_VALIDATE or not both_kinds:
        raise InputError(
            f"{source} needs {MIN_SAMPLES_TO_VALIDATE} samples or more, with removals of both kinds."
        )


def _leave_two_out(degree: int, design: Floats, observed: Floats) -> list[FoldErrors]:
    folds = []
    for pair in map(list, combinations(range(len(observed)), 2)):
        coefficients = np.linalg.lstsq(np.delete(design, pair, axis=0), np.delete(observed, pair, axis=0))[0]
        folds.append(design[pair] @ coefficients - observed[pair])
    errors = np.vstack(folds).T
    return [FoldErrors(degree, float(abs(each).mean()), float(np.sqrt((each**2).mean()))) for each in errors]
