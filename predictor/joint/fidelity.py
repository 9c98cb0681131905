"""Accuracy: each choice's estimated harm, weighed by kind so that it fits the plans that were measured."""

import numpy as np
from scipy.optimize import least_squares

from vitprune.core.joint import GROUP_KINDS
from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.predictor.joint.space import REMOVED, Choices, Shapes, Space

# Narrowing each kind of group, removing an attention layer or a GELU, each precision, and the setting.
ATTENTION, GELU = len(GROUP_KINDS), len(GROUP_KINDS) + 1
FIRST_PRECISION = GELU + 1
KINDS = FIRST_PRECISION + len(PRECISIONS) + 1
# A kind's weight may stray from 1 by about e to this power, for the price of one plan's misfit.
PRIOR_SPREAD, MISFIT = 1.5, 0.1
LEAST_ERROR = 1e-6


class Fidelity:
    """Squared errors of the logits add up. Accuracy halves at one error, which is fitted too."""

    def __init__(self, space: Space) -> None:
        self._space, profile = space, space.profile
        self._groups = np.zeros((len(profile.groups), REMOVED + 1, KINDS))
        for index, group in enumerate(profile.groups):
            self._groups[index, :REMOVED, GROUP_KINDS.index(group.kind)] = group.errors[:REMOVED]
            self._groups[index, REMOVED, ATTENTION if group.kind == "heads" else GELU] = group.errors[REMOVED]
        self._layers = np.zeros((len(space), len(PRECISIONS), KINDS))
        for index, layer in enumerate(profile.layers):
            for precision, error in layer.errors.items():
                place = PRECISIONS.index(precision)
                self._layers[index, place, FIRST_PRECISION + place] = error
        scored = [
            each
            for each in profile.trials
            if each.logit_error and each.plan.setting in (Plan(), profile.setting)
        ]
        errors = np.array([each.logit_error for each in scored], dtype=float)
        weights = self._fit_weights([each.plan for each in scored], errors)
        self._group_errors, self._layer_errors = self._groups @ weights, self._layers @ weights
        self._setting_error = weights[-1] * (profile.setting != Plan())
        self._halving_error = self._fit_halving(
            errors, np.array([each.accuracy for each in scored], dtype=float)
        )

    def squared_error(self, choices: Choices, shapes: Shapes) -> Floats:
        groups = self._group_errors[np.arange(len(self._groups)), self._space.levels(choices)]
        layers = self._layer_errors[np.arange(len(self._layers)), shapes.precisions] * shapes.runs
        return groups.sum(axis=-1) + layers.sum(axis=-1) + self._setting_error

    def accuracy(self, squared_error: Floats) -> Floats:
        return self._space.profile.accuracy / (1 + squared_error / self._halving_error**2)

    def _terms(self, plan: Plan) -> Floats:
        choices = self._space.choices(plan)
        shapes = self._space.shapes(choices)
        terms = self._groups[np.arange(len(self._groups)), self._space.levels(choices)].sum(axis=0)
        terms += shapes.runs @ self._layers[np.arange(len(self._layers)), shapes.precisions]
        terms[-1] = plan.setting != Plan()
        return terms

    def _fit_weights(self, plans: list[Plan], errors: Floats) -> Floats:
        terms = np.array([self._terms(plan) for plan in plans]).reshape(len(plans), KINDS)

        def misfits(logs: Floats) -> Floats:
            predicted = np.sqrt(terms @ np.exp(logs)) + LEAST_ERROR
            return np.concatenate([np.log(predicted / (errors + LEAST_ERROR)) / MISFIT, logs / PRIOR_SPREAD])

        return np.exp(least_squares(misfits, np.zeros(KINDS), bounds=(-20, 20)).x)

    def _fit_halving(self, errors: Floats, accuracies: Floats) -> float:
        candidates = (
            errors.max(initial=LEAST_ERROR) * np.geomspace(0.03, 10, 200) if len(errors) else np.ones(1)
        )
        predicted = self._space.profile.accuracy / (1 + (errors / candidates[:, None]) ** 2)
        return float(candidates[np.square(predicted - accuracies).sum(axis=1).argmin()])
