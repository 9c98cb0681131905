"""From a profile to the problem that searchers solve."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vitprune.core.analysis import MapSamples
from vitprune.core.plan import Floats, Masks, Plan, Precision
from vitprune.core.profile import Origin, Profile, Sample
from vitprune.core.target import Target
from vitprune.predictor.sites.costs import PlanCosts
from vitprune.predictor.sites.error_curve import (
    are_collapsed,
    dense_sample,
    distances,
    fit_error_curve,
    smoothed_accuracy,
)
from vitprune.predictor.sites.polynomial import fit_map, removed_counts
from vitprune.predictor.sites.problem import SiteProblem
from vitprune.predictor.sites.regression import Observations, SitePredictor, correct_sites, fit_sites
from vitprune.predictor.sites.surface import Surface, bounded_surface


def build_problem(
    profile: Profile, target: Target, setting: Plan = Plan(), precision: Precision | None = None
) -> SiteProblem:
    """The search for depth under a float setting, which must be among the samples, at a precision.

    The errors of the setting, of the precision and of the sites add up.
    """
    predictor = _fit_predictor(profile, setting)
    if precision:
        is_own = [each.plan == Plan(linear_precision=precision) for each in profile.samples]
        predictor = replace(predictor, offset=predictor.offset + distances(profile.samples)[is_own].sum())
    return SiteProblem(
        predictor=predictor,
        count_predictor=fit_profile_map(profile),
        costs=PlanCosts(profile.layout, profile.latency, replace(setting, linear_precision=precision)),
        target=target,
        setting=setting,
        setting_points=predictor.setting_points,
    )


def fit_profile_map(profile: Profile) -> Surface:
    """MAP alone. It learns from the searchers' samples too, unless its walks were finetuned."""
    samples = map_samples(profile, ("walk", "search"))
    return bounded_surface(fit_map(*samples), samples.attention_removed, samples.gelu_removed)


def map_samples(profile: Profile, origins: tuple[Origin, ...] = ("walk",)) -> MapSamples:
    """The mean accuracy at each pair of counts, as far as half of it is kept; half the samples at least.

    Further on the loss levels off, and a polynomial that follows it there is wrong near the dense model.
    """
    (samples, accuracy), depth = _map_accuracy(profile), profile.layout.depth
    used = np.array([each.origin in origins or each.plan == Plan() for each in samples])
    used &= [each.plan.setting == Plan() for each in samples]
    used &= accuracy >= min(dense_sample(profile.samples).accuracy / 2, np.median(accuracy[used]))
    counts = np.column_stack(removed_counts(_masks(samples, depth)[used]))
    points, point_of = np.unique(counts, axis=0, return_inverse=True)
    means = np.bincount(point_of, accuracy[used]) / np.bincount(point_of)
    return MapSamples(points[:, 0], points[:, 1], means, depth)


def _map_accuracy(profile: Profile) -> tuple[Sequence[Sample], Floats]:
    if profile.trained_walks:
        # Finetuning on labels moves a model away from the dense one, and not for the worse.
        return profile.trained_walks, np.array([sample.accuracy for sample in profile.trained_walks])
    if profile.borrowed:
        # The other model's walks, as the samples of this one have corrected them.
        samples = (*profile.samples, *profile.borrowed)
        return samples, _fit_predictor(profile, Plan()).accuracy(_masks(samples, profile.layout.depth))
    return profile.samples, smoothed_accuracy(profile.samples)


def _fit_predictor(profile: Profile, setting: Plan) -> SitePredictor:
    depth, curve = profile.layout.depth, fit_error_curve(profile.samples)
    observations, offset = _observations(profile.samples, depth, setting)
    if not profile.borrowed:
        return SitePredictor(fit_sites(observations), curve, offset)
    if not distances(profile.samples).any():
        curve = replace(fit_error_curve(profile.borrowed), dense_accuracy=curve.dense_accuracy)
    borrowed = fit_sites(_observations(profile.borrowed, depth, Plan())[0])
    return SitePredictor(correct_sites(borrowed, observations), curve, offset)


def _observations(samples: Sequence[Sample], depth: int, setting: Plan) -> tuple[Observations, float]:
    """The samples without a setting, and those under this one less its own distance; and that distance."""
    plans, distance = [sample.plan for sample in samples], distances(samples)
    offset = float(distance[plans.index(setting)])
    distance = distance - [offset * (plan.setting == setting) for plan in plans]
    usable = np.array([plan.setting in (Plan(), setting) for plan in plans])
    return Observations(
        _masks(samples, depth)[usable], distance[usable], are_collapsed(samples)[usable]
    ), offset


def _masks(samples: Sequence[Sample], depth: int) -> Masks:
    return np.array([sample.plan.mask(depth) for sample in samples])


def map_surface(profile: Profile) -> Floats:
    """MAP's accuracy by attention layers removed, and then by GELUs. With no attention left it is 0."""
    accuracy = fit_profile_map(profile).table.clip(0, 100)
    accuracy[-1] = 0
    return accuracy
