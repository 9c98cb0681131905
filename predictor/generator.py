"""Plausible problems, by Silverman's smoothed bootstrap of real ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vitprune.core.plan import Floats
from vitprune.core.profile import Profile, ranked_error
from vitprune.predictor.accuracy import AccuracyModel
from vitprune.predictor.problem import Problem

# Standard deviations of logarithms: of all errors together, of those of one kind, and of a latency term.
MODEL_STD, KIND_STD, COST_STD = 0.8, 0.5, 0.3


def generate(real: Sequence[Problem], rng: np.random.Generator) -> Problem:
    """Returns one of the `real` problems with errors that are resampled from its own, and other latencies.

    It changes the fitted predictors, and fits nothing, so that an environment's `reset` is quick.
    """
    source = real[int(rng.integers(len(real)))]
    accuracy, latency = source.accuracy_model, source.latency_model
    assert isinstance(accuracy, AccuracyModel)
    whole = accuracy.group_errors[:, -1] + 1e-3 * accuracy.group_errors[:, -1].mean() + 1e-30
    drawn = _resampled(whole, np.array([group.kind for group in source.profile.groups]), rng)
    return replace(
        source,
        accuracy_model=accuracy.scaled(drawn / whole),
        latency_model=latency.scaled(rng.lognormal(0, COST_STD, len(latency.factors))),
    )


def generated_profile(problem: Problem) -> Profile:
    """Returns the profile that a generated problem would have come from: its source's, as it predicts it."""
    source, accuracy = problem.profile, problem.accuracy_model
    assert isinstance(accuracy, AccuracyModel)
    samples = []
    for sample in (each for each in source.samples if each.plan.in_float.setting == source.setting):
        error = accuracy.squared_error(problem.units.shapes_of([sample.plan]))[0]
        score = float(accuracy.accuracy(error))
        logit_error = float(error) ** 0.5 / ranked_error(1, score, source.accuracy)
        samples.append(replace(sample, accuracy=score, divergence=None, logit_error=logit_error))
    errors = map(tuple, accuracy.group_errors.tolist())
    return replace(
        source,
        model=f"generated from {source.model}",
        fingerprint="generated",
        groups=tuple(replace(group, errors=own) for group, own in zip(source.groups, errors, strict=True)),
        samples=tuple(samples),
        timings=tuple(
            replace(each, speedup=problem.latency_model.speedup(each.plan)) for each in source.timings
        ),
    )


def _resampled(errors: Floats, kinds: np.ndarray, rng: np.random.Generator) -> Floats:
    """Within each kind, the logarithms keep their variance in expectation, and their mean is shifted."""
    logs = np.log(errors)
    for kind in np.unique(kinds):
        own = logs[kinds == kind]
        bandwidth = 1.06 * len(own) ** -0.2
        deviations = rng.choice(own - own.mean(), len(own)) + rng.normal(0, bandwidth * own.std(), len(own))
        logs[kinds == kind] = rng.normal(own.mean(), KIND_STD) + deviations / np.hypot(1, bandwidth)
    return np.exp(logs + rng.normal(0, MODEL_STD))
