"""The predictors' errors on plans that they were not fitted to."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from vitprune.core.plan import Plan
from vitprune.core.profile import Profile, TimedPlan
from vitprune.core.result import PredictorFit
from vitprune.predictor.error_curve import smoothed_accuracy
from vitprune.predictor.lattice import fit_surface
from vitprune.predictor.problem import Problem

FOLDS = 5


def held_out_fit(profile: Profile) -> PredictorFit | None:
    """Returns the cross-validated errors on the samples that remove several sites, as searchers' plans do."""
    samples = [each for each in profile.samples if each.plan.setting == profile.base]
    several = [index for index, each in enumerate(samples) if len(each.plan.attention + each.plan.gelu) > 1]
    if len(several) < 2 or not profile.has_sites:
        return None
    smoothed, errors = smoothed_accuracy(samples, profile.accuracy).clip(0, 100), []
    for fold in filter(None, (several[start::FOLDS] for start in range(FOLDS))):
        rest = tuple(each for index, each in enumerate(samples) if index not in fold)
        problem = Problem.of(replace(profile, samples=rest, setting=profile.base, trained_walks=None))
        shapes = problem.units.shapes_of([samples[index].plan for index in fold])
        models = (problem.accuracy_model, fit_surface(problem.profile))
        ours, alone = (model.accuracy(model.squared_error(shapes)) for model in models)
        raw = [samples[index].accuracy for index in fold]
        errors.append(np.abs([ours - smoothed[fold], alone - smoothed[fold], ours - raw]))
    return PredictorFit(len(several), *np.hstack(errors).mean(axis=1).tolist())


def latency_errors_percent(profile: Profile, timings: Collection[TimedPlan]) -> list[float]:
    """Returns the error of each timed plan's predicted latency."""
    model = Problem.of(profile).latency_model
    return [100 * abs(each.speedup / model.speedup(each.plan) - 1) for each in timings]


def lies_outside(profile: Profile, plan: Plan) -> bool:
    """Tells whether no sample removes as many attention layers as a plan does, and as many GELUs too."""
    sampled = (sample.plan for sample in (*profile.samples, *(profile.borrowed or ())))
    return not any(
        len(each.attention) >= len(plan.attention) and len(each.gelu) >= len(plan.gelu) for each in sampled
    )
