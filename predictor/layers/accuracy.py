"""Accuracy: each action's estimated error, corrected so that it fits the plans that were measured."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from vitprune.core.joint import GROUP_KINDS, GroupFacts, Trial
from vitprune.core.plan import PRECISIONS, Floats
from vitprune.core.profile import ranked_error
from vitprune.predictor.layers.actions import REMOVED, Choices, LayerActions, Shapes

# The kinds of cut: pruning each kind of group, and then removing an attention layer or a GELU.
ATTENTION, GELU = len(GROUP_KINDS), len(GROUP_KINDS) + 1
# The prior standard deviations of the corrections, and that of a plan's residual in the logarithm.
KIND_STD, GROUP_STD, EXPONENT_STD, RESIDUAL_STD = 1.5, 0.7, 0.3, 0.1
# Of the trend from the first block to the last: the one that all cuts share, and pruning's own.
TREND_STDS = (2.0, 1.0)
# Between the errors of two removed sites: a factor for each block between them, and one for unlike kinds.
CORRELATION, CROSS_CORRELATION = 0.6, 0.4
MIN_ERROR = 1e-6


class _Errors(NamedTuple):
    """Squared errors of the logits: by group and level, by layer and precision, and of the setting.

    `correlations` are those between the errors of two removed groups. They shrink with the share that is cut.
    """

    groups: Floats
    layers: Floats
    setting: float
    correlations: Floats

    def total(self, levels: Choices, shapes: Shapes) -> Floats:
        groups = self.groups[np.arange(len(self.groups)), levels]
        layers = self.layers[np.arange(len(self.layers)), shapes.precisions] * shapes.runs
        shared = np.sqrt(groups) * levels / REMOVED
        return (groups + shared * (shared @ self.correlations)).sum(axis=-1) + layers.sum(axis=-1)


class LayerAccuracy:
    """The accuracy model. Squared errors of the logits add up, and accuracy halves at a fitted error.

    The estimates know nothing of the repair, which restores some groups better than others, and a mild cut
    better than a deep one. So each kind and each group gets a factor, and all curves one exponent.
    The blocks that follow a cut make up for it, so the factors have a trend over the blocks.
    """

    def __init__(self, actions: LayerActions) -> None:
        self._actions, profile = actions, actions.profile
        self._estimates = _Errors(
            np.array([group.errors for group in profile.groups]).reshape(-1, REMOVED + 1),
            np.array([[layer.errors.get(each, 0.0) for each in PRECISIONS] for layer in profile.layers]),
            float(profile.setting != profile.base),
            profile.fits_trend * _correlations(profile.groups),
        )
        self._kinds = np.zeros(self._estimates.groups.shape, dtype=int)
        for kinds, group in zip(self._kinds, profile.groups, strict=True):
            kinds[:], kinds[REMOVED] = GROUP_KINDS.index(group.kind), ATTENTION + (group.kind != "heads")
        trials = [
            t for t in profile.trials if t.logit_error and t.plan.setting in (profile.base, profile.setting)
        ]
        errors = np.array([each.logit_error for each in trials], dtype=float)
        if profile.fits_collapse:
            errors *= [ranked_error(1, each.accuracy or 0, profile.accuracy) for each in trials]
        self._errors = self._fit_errors(trials, errors) if trials else self._estimates
        self._halving_error = self._fit_halving(errors, np.array([t.accuracy for t in trials], dtype=float))

    def squared_error(self, choices: Choices, shapes: Shapes) -> Floats:
        return self._errors.total(self._actions.levels(choices), shapes) + self._errors.setting

    def accuracy(self, squared_error: Floats) -> Floats:
        return self._actions.profile.accuracy / (1 + squared_error / self._halving_error**2)

    def _fit_errors(self, trials: list[Trial], errors: Floats) -> _Errors:
        actions, estimates = self._actions, self._estimates
        choices = np.array([actions.choices(each.plan) for each in trials])
        levels, shapes = actions.levels(choices), actions.shapes(choices)
        has_setting = np.array([each.plan.setting != actions.profile.base for each in trials])
        sizes = (GELU + 1, len(PRECISIONS), 1, len(self._kinds), len(self._kinds), 1, 1, 1)
        stds = np.repeat([*[KIND_STD] * 3, *[GROUP_STD] * 2, EXPONENT_STD, *TREND_STDS], sizes)
        positions = actions.profile.fits_trend * actions.positions
        depths = estimates.groups / (estimates.groups[:, -1:] + 1e-30) + 1e-12
        if actions.profile.fits_trend:
            # A deep cut of the embedding collapses the model, which would bend the other groups' curves.
            depths[self._kinds == GROUP_KINDS.index("embedding")] = 1

        def corrected(terms: Floats) -> _Errors:
            parts = np.split(terms, np.cumsum(sizes)[:-1])
            kinds, precisions, setting, pruning, removal, exponent, trend, pruning_trend = parts
            pruning, removal = pruning + (trend + pruning_trend) * positions, removal + trend * positions
            own = np.where(np.arange(REMOVED + 1) < REMOVED, pruning[:, None], removal[:, None])
            return _Errors(
                estimates.groups * np.exp(kinds[self._kinds] + own) * depths ** max(exponent[0], -0.9),
                estimates.layers * np.exp(precisions),
                estimates.setting * np.exp(setting[0]),
                estimates.correlations,
            )

        def residuals(terms: Floats) -> Floats:
            fitted = corrected(terms)
            predicted = np.sqrt(fitted.total(levels, shapes) + has_setting * fitted.setting) + MIN_ERROR
            return np.concatenate([np.log(predicted / (errors + MIN_ERROR)) / RESIDUAL_STD, terms / stds])

        terms = least_squares(residuals, np.zeros(len(stds)), bounds=(-20, 20)).x
        cut = np.unique(self._kinds[np.arange(len(self._kinds)), levels][levels > 0])
        if actions.profile.fits_trend and len(cut):
            # Or the search would favour a kind that no trial has cut, since most estimates are too low.
            terms[np.setdiff1d(np.arange(GELU + 1), cut)] = KIND_STD + max(terms[cut].max(), 0)
        return corrected(terms)

    def _fit_halving(self, errors: Floats, accuracies: Floats) -> float:
        if not len(errors):
            return 1.0
        candidates = errors.max() * np.geomspace(0.03, 10, 200)
        predicted = self._actions.profile.accuracy / (1 + (errors / candidates[:, None]) ** 2)
        return float(candidates[np.square(predicted - accuracies).sum(axis=1).argmin()])


def _correlations(groups: Sequence[GroupFacts]) -> Floats:
    blocks = np.array([np.nan if each.block is None else each.block for each in groups])
    kinds = np.array([each.kind for each in groups])
    by_distance = np.nan_to_num(CORRELATION ** np.abs(blocks[:, None] - blocks))
    return by_distance * np.where(kinds[:, None] == kinds, 1 - np.eye(len(groups)), CROSS_CORRELATION)
