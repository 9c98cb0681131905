"""The accuracy of any plan: each cut's estimated error, corrected to fit the plans that were scored."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy.optimize import least_squares

from vitprune.core.layout import GROUP_KINDS, REMOVED, GroupFacts
from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.core.profile import ranked_error
from vitprune.predictor.error_curve import fit_error_curve, squared_errors
from vitprune.predictor.units import Shapes, Units

# The kinds of cut: pruning each kind of group, and then removing an attention layer or a GELU.
ATTENTION, GELU = len(GROUP_KINDS), len(GROUP_KINDS) + 1
# The prior standard deviations of the corrections' logarithms.
KIND_STD, GROUP_STD, EXPONENT_STD, CORRELATION_STD = 1.5, 0.5, 0.3, 1.0
# Those of the trend from the first block to the last: the one that all cuts share, and pruning's own.
TREND_STDS = (2.0, 1.0)
# That of the logarithm of one sample's squared error. It grows as the sample's accuracy collapses.
RESIDUAL_STD = 0.2
# The prior correlation between the errors of two removed sites has one factor for each block between them,
# and one for unlike kinds.
CORRELATION, CROSS_CORRELATION = 0.6, 0.4
MIN_SQUARED_ERROR = 1e-12


class Accuracy(Protocol):
    """What a `Problem` asks of the source of its accuracies."""

    def squared_error(self, shapes: Shapes) -> Floats:
        """Returns a measure of the damage, which falls as the accuracy rises."""

    def accuracy(self, squared_error: Floats) -> Floats:
        """Returns the accuracy in percent."""

    def uncertainty(self, shapes: Shapes) -> Floats:
        """Returns a figure that is greater where the samples say less."""


class _Observation(NamedTuple):
    """A sample as the fit sees it. `std` is that of its squared error's logarithm."""

    plan: Plan
    squared_error: float
    std: float
    has_setting: bool
    is_borrowed: bool


class AccuracyModel:
    """Predicts the squared error of the logits as a sum over cuts, in which nearby cuts correlate.

    The profile's estimates know nothing of how well each cut is repaired. So the logarithm of each is
    corrected by a sum of fitted weights: for its kind, as MAP has a slope for each kind; for its group; for
    its depth; and for its block's place, since later blocks make up for an early cut.

    Attributes:
        group_errors: The corrected squared error of each group at each level.
    """

    def __init__(self, units: Units) -> None:
        profile = units.profile
        self._estimates = np.array([group.errors for group in profile.groups]).reshape(-1, REMOVED + 1)
        self._layer_estimates = np.array(
            [[layer.errors.get(each, 0.0) for each in PRECISIONS] for layer in profile.layers]
        )
        self._prior_correlations = _correlations(profile.groups)
        self._design, self._stds = _design(profile.groups, self._estimates)
        self._has_setting = profile.setting != profile.base
        settings, borrowed = (profile.base, profile.setting), profile.borrowed or ()
        own = [each for each in profile.samples if each.plan.in_float.setting in settings]
        sources = [(own, profile.accuracy), (borrowed, max((each.accuracy for each in borrowed), default=0))]
        observations = [
            _Observation(
                each.plan,
                error,
                RESIDUAL_STD * ranked_error(1, each.accuracy, dense),
                has_setting=samples is own and each.plan.in_float.setting != profile.base,
                is_borrowed=samples is not own,
            )
            for samples, dense in sources
            for each, error in zip(samples, squared_errors(samples, dense), strict=True)
            if error > MIN_SQUARED_ERROR
        ]
        if all(each.is_borrowed for each in observations):
            # Until this model shows an error of its own, the other one's scale is all that is known.
            observations = [each._replace(is_borrowed=False) for each in observations]
            self.curve = replace(fit_error_curve(*sources[1]), dense_accuracy=profile.accuracy)
        else:
            self.curve = fit_error_curve(*sources[0])
        self._covariance = np.diag(self._stds**2)
        self._set_weights(np.zeros(len(self._stds)))
        if observations:
            self._fit(units, observations)

    def squared_error(self, shapes: Shapes) -> Floats:
        groups, shared, layers = self._parts(shapes)
        return (groups + shared).sum(axis=-1) + layers.sum(axis=-1) + self._has_setting * self._setting_error

    def accuracy(self, squared_error: Floats) -> Floats:
        return self.curve.accuracy(squared_error)

    def uncertainty(self, shapes: Shapes) -> Floats:
        """Returns the posterior's standard deviation of the error's logarithm, by Laplace's approximation."""
        slopes = self._log_error(shapes, np.array(self._has_setting))[1]
        return np.sqrt(((slopes @ self._covariance) * slopes).sum(axis=-1).clip(min=0))

    def scaled(self, ratios: Floats) -> "AccuracyModel":
        """Returns a model in which each group's errors are so many times these."""
        other = copy.copy(self)
        other.group_errors = self.group_errors * ratios[:, None]
        return other

    def _set_weights(self, weights: Floats) -> None:
        """The last weights are each precision's, the setting's, the correlations' and a borrowed model's."""
        self.group_errors = self._estimates * np.exp((self._design @ weights).clip(-50, 50))
        *precisions, self._setting_error, strength, _ = np.exp(weights[-len(PRECISIONS) - 3 :].clip(-50, 50))
        self._layer_errors = self._layer_estimates * precisions
        self._correlations = strength * self._prior_correlations

    def _parts(self, shapes: Shapes) -> tuple[Floats, Floats, Floats]:
        """Returns each group's own error, what it adds together with its neighbours, and each layer's."""
        groups = self.group_errors[np.arange(len(self.group_errors)), shapes.levels]
        lengths = np.sqrt(groups) * shapes.levels / REMOVED
        layers = self._layer_errors[np.arange(len(self._layer_errors)), shapes.precisions] * shapes.runs
        return groups, lengths * (lengths @ self._correlations), layers

    def _log_error(self, shapes: Shapes, has_setting: np.ndarray) -> tuple[Floats, Floats]:
        """Returns the logarithm of each plan's squared error, and its slope along each weight."""
        groups, shared, layers = self._parts(shapes)
        design = self._design[np.arange(len(self._design)), shapes.levels]
        slopes = np.einsum("...g,...gw->...w", groups + shared, design)
        for index in range(len(PRECISIONS)):
            slopes[..., index - len(PRECISIONS) - 3] = (layers * (shapes.precisions == index)).sum(axis=-1)
        slopes[..., -3], slopes[..., -2] = has_setting * self._setting_error, shared.sum(axis=-1)
        total = (groups + shared).sum(axis=-1) + layers.sum(axis=-1) + slopes[..., -3] + MIN_SQUARED_ERROR
        return np.log(total), slopes / total[..., None]

    def _fit(self, units: Units, observations: Sequence[_Observation]) -> None:
        """Finds the most probable weights. The last is the scale of a borrowed model's errors."""
        plans, *columns = zip(*observations, strict=True)
        shapes, (errors, stds, has_setting, is_borrowed) = units.shapes_of(plans), map(np.array, columns)

        def residuals(weights: Floats) -> Floats:
            self._set_weights(weights)
            predicted = self._log_error(shapes, has_setting)[0] + is_borrowed * weights[-1]
            return np.concatenate([(predicted - np.log(errors)) / stds, weights / self._stds])

        def jacobian(weights: Floats) -> Floats:
            self._set_weights(weights)
            slopes = self._log_error(shapes, has_setting)[1]
            slopes[:, -1] = is_borrowed
            return np.vstack([slopes / stds[:, None], np.diag(1 / self._stds)])

        fit = least_squares(residuals, np.zeros(len(self._stds)), jacobian, method="lm", ftol=1e-6)
        weights, self._covariance = fit.x, np.linalg.inv(fit.jac.T @ fit.jac)
        is_cut = fit.jac[: len(errors), : GELU + 1].any(axis=0)
        if is_cut.any():
            # Most estimates are too low, so the search would favour a kind that no sample has cut.
            weights[: GELU + 1][~is_cut] = KIND_STD + max(weights[: GELU + 1][is_cut].max(), 0)
        self._set_weights(weights)


def block_places(groups: Sequence[GroupFacts]) -> Floats:
    """Returns the place of each group's block, from -0.5 to 0.5. A group outside the blocks has 0."""
    last = max((group.block or 0 for group in groups), default=0)
    return np.array(
        [0.0 if group.block is None or not last else group.block / last - 0.5 for group in groups]
    )


def _design(groups: Sequence[GroupFacts], estimates: Floats) -> tuple[Floats, Floats]:
    """Returns how much each weight counts for each group at each level, and each weight's prior deviation."""
    count, is_removed = len(groups), np.arange(REMOVED + 1) == REMOVED
    pruned = np.array([GROUP_KINDS.index(group.kind) for group in groups], dtype=int)[:, None]
    kinds = np.where(is_removed, ATTENTION + (pruned != GROUP_KINDS.index("heads")), pruned)
    own = np.eye(2 * count)[np.arange(count)[:, None] + count * is_removed]
    # A deep cut of the embedding collapses the model, which would bend the other groups' curves.
    depths = np.log(estimates / (estimates[:, -1:] + 1e-30) + 1e-12) * (
        pruned != GROUP_KINDS.index("embedding")
    )
    places = block_places(groups)[:, None] * np.ones(REMOVED + 1)
    rest = np.stack([depths, places, places * ~is_removed, *[0 * places] * (len(PRECISIONS) + 3)], axis=-1)
    stds = [*[KIND_STD] * (GELU + 1), *[GROUP_STD] * 2 * count, EXPONENT_STD, *TREND_STDS]
    stds += [*[KIND_STD] * (len(PRECISIONS) + 1), CORRELATION_STD, KIND_STD]
    return np.concatenate([np.eye(GELU + 1)[kinds], own, rest], axis=-1), np.array(stds)


def _correlations(groups: Sequence[GroupFacts]) -> Floats:
    blocks = np.array([np.nan if each.block is None else each.block for each in groups])
    kinds, distances = np.array([each.kind for each in groups]), np.abs(blocks[:, None] - blocks)
    by_distance = np.nan_to_num(CORRELATION**distances)
    return by_distance * np.where(kinds[:, None] == kinds, 1 - np.eye(len(groups)), CROSS_CORRELATION)
