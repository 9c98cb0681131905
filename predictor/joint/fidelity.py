"""Accuracy: each choice's estimated harm, corrected so that it fits the plans that were measured."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from vitprune.core.joint import GROUP_KINDS, Trial
from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.predictor.joint.space import REMOVED, Choices, Shapes, Space

# The kinds of cut: narrowing each kind of group, and then removing an attention layer or a GELU.
ATTENTION, GELU = len(GROUP_KINDS), len(GROUP_KINDS) + 1
# How far each correction may stray from 0, for the price of one plan's misfit in the logarithm.
KIND_SPREAD, GROUP_SPREAD, BEND_SPREAD, MISFIT = 1.5, 0.7, 0.3, 0.1
LEAST_ERROR = 1e-6


class _Harms(NamedTuple):
    """Squared errors of the logits: by group and level, by layer and precision, and of the setting."""

    groups: Floats
    layers: Floats
    setting: float

    def total(self, levels: Choices, shapes: Shapes) -> Floats:
        groups = self.groups[np.arange(len(self.groups)), levels]
        layers = self.layers[np.arange(len(self.layers)), shapes.precisions] * shapes.runs
        return groups.sum(axis=-1) + layers.sum(axis=-1)


class Fidelity:
    """Squared errors of the logits add up. Accuracy halves at one error, which is fitted too.

    The estimates know nothing of the repair, which mends some groups better than others, and a mild cut
    better than a deep one. So each kind and each group gets a factor, and all curves one bend.
    """

    def __init__(self, space: Space) -> None:
        self._space, profile = space, space.profile
        self._estimates = _Harms(
            np.array([group.errors for group in profile.groups]).reshape(-1, REMOVED + 1),
            np.array([[layer.errors.get(each, 0.0) for each in PRECISIONS] for layer in profile.layers]),
            float(profile.setting != Plan()),
        )
        self._kinds = np.zeros(self._estimates.groups.shape, dtype=int)
        for kinds, group in zip(self._kinds, profile.groups, strict=True):
            kinds[:], kinds[REMOVED] = GROUP_KINDS.index(group.kind), ATTENTION + (group.kind != "heads")
        trials = [t for t in profile.trials if t.logit_error and t.plan.setting in (Plan(), profile.setting)]
        errors = np.array([each.logit_error for each in trials], dtype=float)
        self._harms = self._fit_harms(trials, errors) if trials else self._estimates
        self._halving_error = self._fit_halving(errors, np.array([t.accuracy for t in trials], dtype=float))

    def squared_error(self, choices: Choices, shapes: Shapes) -> Floats:
        return self._harms.total(self._space.levels(choices), shapes) + self._harms.setting

    def accuracy(self, squared_error: Floats) -> Floats:
        return self._space.profile.accuracy / (1 + squared_error / self._halving_error**2)

    def _fit_harms(self, trials: list[Trial], errors: Floats) -> _Harms:
        space, estimates = self._space, self._estimates
        choices = np.array([space.choices(each.plan) for each in trials])
        levels, shapes = space.levels(choices), space.shapes(choices)
        has_setting = np.array([each.plan.setting != Plan() for each in trials])
        sizes = (GELU + 1, len(PRECISIONS), 1, len(self._kinds), len(self._kinds), 1)
        spreads = np.repeat([*[KIND_SPREAD] * 3, GROUP_SPREAD, GROUP_SPREAD, BEND_SPREAD], sizes)
        depths = estimates.groups / (estimates.groups[:, -1:] + 1e-30) + 1e-12

        def corrected(terms: Floats) -> _Harms:
            kinds, precisions, setting, narrowing, removal, bend = np.split(terms, np.cumsum(sizes)[:-1])
            own = np.where(np.arange(REMOVED + 1) < REMOVED, narrowing[:, None], removal[:, None])
            return _Harms(
                estimates.groups * np.exp(kinds[self._kinds] + own) * depths ** max(bend[0], -0.9),
                estimates.layers * np.exp(precisions),
                estimates.setting * np.exp(setting[0]),
            )

        def misfits(terms: Floats) -> Floats:
            harms = corrected(terms)
            predicted = np.sqrt(harms.total(levels, shapes) + has_setting * harms.setting) + LEAST_ERROR
            return np.concatenate([np.log(predicted / (errors + LEAST_ERROR)) / MISFIT, terms / spreads])

        return corrected(least_squares(misfits, np.zeros(len(spreads)), bounds=(-20, 20)).x)

    def _fit_halving(self, errors: Floats, accuracies: Floats) -> float:
        if not len(errors):
            return 1.0
        candidates = errors.max() * np.geomspace(0.03, 10, 200)
        predicted = self._space.profile.accuracy / (1 + (errors / candidates[:, None]) ** 2)
        return float(candidates[np.square(predicted - accuracies).sum(axis=1).argmin()])
