"""Plausible profiles, by Silverman's smoothed bootstrap of real ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from vitprune.core.joint import JointProfile
from vitprune.core.plan import PRECISIONS, Floats, Plan
from vitprune.core.profile import Profile
from vitprune.core.target import Target
from vitprune.predictor.layers.accuracy import LayerAccuracy
from vitprune.predictor.layers.actions import LayerActions
from vitprune.predictor.sites.error_curve import fit_error_curve
from vitprune.predictor.sites.fit import build_problem

# Standard deviations of logarithms: of all errors together, of those of one kind, and of an operation's cost.
MODEL_STD, KIND_STD, COST_STD = 0.8, 0.5, 0.3
# Of the mean error. A regression can give a harmless site a weight below 0.
MIN_ERROR_SHARE = 0.02

P = TypeVar("P", Profile, JointProfile)


def generate(real: Sequence[P], rng: np.random.Generator) -> P:
    """A profile with the layers of one of the `real` ones, and errors that are resampled from its own."""
    source = real[int(rng.integers(len(real)))]
    source = replace(source, model=f"generated from {source.model}", fingerprint="generated")
    generated: Any = (
        _site_profile(source, rng) if isinstance(source, Profile) else _joint_profile(source, rng)
    )
    return generated


def _site_profile(source: Profile, rng: np.random.Generator) -> Profile:
    problem, curve = build_problem(source, Target()), fit_error_curve(source.samples)
    errors = _floored(-problem.predictor.points(np.eye(problem.steps, dtype=bool)))
    drawn = _resampled(errors, np.arange(problem.steps) % 2, rng)
    samples = []
    for sample in (each for each in source.samples if each.plan.setting == Plan()):
        mask = problem.encode(sample.plan)
        ratio = (mask @ drawn) / (mask @ errors) if mask.any() else 0
        distance = np.maximum(-ratio * problem.predictor.points(mask), 0)
        accuracy = float(curve.accuracy(distance).clip(0, 100))
        samples.append(replace(sample, accuracy=accuracy, divergence=None, logit_error=float(distance**0.5)))
    operations = sorted({cost.layer.operation for cost in source.latency.costs})
    factors = {operation: rng.lognormal(sigma=COST_STD) for operation in operations}
    factors["class_attention"] = factors["attention"]
    costs = tuple(
        replace(cost, latency_ms=factors[cost.layer.operation] * cost.latency_ms)
        for cost in source.latency.costs
    )
    return replace(source, samples=tuple(samples), latency=replace(source.latency, costs=costs))


def _joint_profile(source: JointProfile, rng: np.random.Generator) -> JointProfile:
    actions = LayerActions(source)
    model, estimates = LayerAccuracy(actions), np.array([group.errors for group in source.groups])
    whole = _floored(estimates[:, -1])
    kinds = np.array([group.kind for group in source.groups])
    drawn = estimates * (_resampled(whole, kinds, rng) / whole)[:, None]
    trials = []
    for trial in (each for each in source.trials if each.plan.setting == source.setting):
        choices = actions.choices(trial.plan)
        cuts = np.arange(len(estimates)), actions.levels(choices)
        # The part of the error that is the precisions' and the setting's stays as it is.
        total, uncut = (
            model.squared_error(each, actions.shapes(each)) for each in (choices, choices % len(PRECISIONS))
        )
        error = np.maximum(uncut + (total - uncut) * drawn[cuts].sum() / (estimates[cuts].sum() or 1), 0)
        trials.append(replace(trial, accuracy=float(model.accuracy(error)), logit_error=float(error**0.5)))
    groups = tuple(
        replace(group, errors=tuple(errors))
        for group, errors in zip(source.groups, drawn.tolist(), strict=True)
    )
    return replace(source, groups=groups, trials=tuple(trials), fits_collapse=False)


def _floored(errors: Floats) -> Floats:
    return errors.clip(min=MIN_ERROR_SHARE * np.abs(errors).mean() + 1e-12)


def _resampled(errors: Floats, kinds: np.ndarray, rng: np.random.Generator) -> Floats:
    """Within each kind, the logarithms keep their variance in expectation, and their mean is shifted."""
    logs = np.log(errors)
    for kind in np.unique(kinds):
        own = logs[kinds == kind]
        bandwidth = 1.06 * len(own) ** -0.2
        deviations = rng.choice(own - own.mean(), len(own)) + rng.normal(0, bandwidth * own.std(), len(own))
        logs[kinds == kind] = rng.normal(own.mean(), KIND_STD) + deviations / np.hypot(1, bandwidth)
    return np.exp(logs + rng.normal(0, MODEL_STD))
