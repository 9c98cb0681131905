"""Validation of a profile's predictor."""

from dataclasses import replace

import numpy as np

from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.result import PredictorFit
from vitprune.core.target import Target
from vitprune.predictor.sites.error_curve import smoothed_accuracy
from vitprune.predictor.sites.fit import build_problem

FOLDS = 5


def held_out_fit(profile: Profile) -> PredictorFit | None:
    """The cross-validated errors on the samples that remove several sites, as searchers' plans do."""
    samples, depth = profile.samples, profile.layout.depth
    several = [
        index
        for index, sample in enumerate(samples)
        if sample.plan.setting == Plan() and sample.plan.mask(depth).sum() > 1
    ]
    if len(several) < 2:
        return None
    smoothed, errors = smoothed_accuracy(samples).clip(0, 100), []
    for fold in filter(None, (several[start::FOLDS] for start in range(FOLDS))):
        rest = tuple(sample for index, sample in enumerate(samples) if index not in fold)
        problem = build_problem(replace(profile, samples=rest, trained_walks=None), Target())
        masks = np.array([samples[index].plan.mask(depth) for index in fold])
        ours, alone = (model.accuracy(masks) for model in (problem.predictor, problem.count_predictor))
        raw = [samples[index].accuracy for index in fold]
        errors.append(np.abs([ours - smoothed[fold], alone - smoothed[fold], ours - raw]))
    return PredictorFit(len(several), *np.hstack(errors).mean(axis=1).tolist())


def lies_outside(profile: Profile, plan: Plan) -> bool:
    """Whether no sample removes as many attention layers, and as many GELUs too."""
    sampled = (sample.plan for sample in (*profile.samples, *(profile.borrowed or ())))
    return not any(
        len(each.attention) >= len(plan.attention) and len(each.gelu) >= len(plan.gelu) for each in sampled
    )
