"""From a profile to the problem that searchers solve."""

from collections.abc import Collection, Sequence

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats, Masks, Plan
from vitprune.core.problem import Problem
from vitprune.core.profile import Profile, Sample
from vitprune.core.target import Target
from vitprune.predictor.costs import PlanCosts, leanest_mask, plan_speedup
from vitprune.predictor.polynomial import fit_map, removed_counts
from vitprune.predictor.settings import fastest_plan
from vitprune.predictor.sites import fit_sites
from vitprune.predictor.surface import Surface, bounded_surface


def build_problem(profile: Profile, target: Target, setting: Plan = Plan()) -> Problem:
    """The search for depth under a setting, which must be among the samples. Its harm adds to the sites'."""
    plans, accuracy = [sample.plan for sample in profile.samples], smoothed_accuracy(profile.samples)
    depth_only = np.array([plan.setting == Plan() for plan in plans])
    counts = fit_profile_map(profile)
    return Problem(
        predictor=fit_sites(counts, _masks(profile)[depth_only], accuracy[depth_only]),
        count_predictor=counts,
        costs=PlanCosts(profile.layout, profile.latency, setting),
        target=target,
        setting=setting,
        setting_points=float(accuracy[plans.index(Plan())] - accuracy[plans.index(setting)]),
    )


def fit_profile_map(profile: Profile) -> Surface:
    """MAP, fitted to the three walks as far as the model keeps half its accuracy; half the samples at least.

    Further on the loss levels off, and a polynomial that follows it there is wrong near the dense model.
    """
    walked = np.array([sample.origin == "walk" or sample.plan == Plan() for sample in profile.samples])
    smoothed = smoothed_accuracy(profile.samples)
    walked &= smoothed >= min(_dense(profile.samples).accuracy / 2, np.median(smoothed[walked]))
    masks, accuracy = _masks(profile)[walked], smoothed[walked]
    return bounded_surface(fit_map(*removed_counts(masks), accuracy, profile.layout.depth), masks)


def smoothed_accuracy(samples: Sequence[Sample]) -> Floats:
    """Each sample's accuracy as its divergence from the dense model implies it.

    On a few hundred images, accuracy moves by chance more than one site moves it. Divergence is
    far steadier, and the drop grows in step with it, so all samples together set one exchange rate.
    """
    dense_accuracy = _dense(samples).accuracy
    accuracy = np.array([sample.accuracy for sample in samples], dtype=float)
    divergence = np.array([sample.divergence for sample in samples], dtype=float)
    if not divergence.sum() > 0:
        return accuracy
    # Should no drop show at all, plans must still be ranked by their divergence.
    points_per_nat = max((dense_accuracy - accuracy).sum() / divergence.sum(), 1.0)
    return dense_accuracy - points_per_nat * divergence


def check_reachable(profile: Profile, target: Target, levers: Collection[str] = ("depth",)) -> None:
    """Refuses a target that no plan can meet, and names the most that is possible."""
    costs = PlanCosts(profile.layout, profile.latency)
    leanest, greatest = leanest_mask(costs.depth), greatest_speedup(profile, levers)
    if target.budget is not None and target.budget > leanest.sum():
        raise InputError(
            f"--budget {target.budget} is out of reach: at most {leanest.sum()} sites can go, "
            "since one attention layer must stay."
        )
    most, or_else = int(leanest.sum()), ""
    if target.budget is not None:
        most, or_else = target.budget, ", or raise --budget"
        setting = fastest_plan(profile.layout, profile.latency, levers).setting
        costs = PlanCosts(profile.layout, profile.latency, setting)
        greatest = float(costs.speedup(costs.fastest_mask(most)))
    if target.speedup is not None and target.speedup > max(greatest, 1):
        raise InputError(
            f"--speedup {target.speedup:g} is out of reach: the greatest possible speed-up here is "
            f"{np.floor(greatest * 100) / 100:.2f}x (predicted from measured layer costs), with "
            f"--levers {','.join(levers)} used to the utmost. Ask for less{or_else}."
        )
    if target.max_size_mb is not None and target.max_size_mb < (least := costs.least_size_mb(most)):
        raise InputError(
            f"--max-size-mb {target.max_size_mb:g} is out of reach: the smallest possible model has "
            f"{np.ceil(least * 100) / 100:.2f} MB. Allow more{or_else}."
        )


def greatest_speedup(profile: Profile, levers: Collection[str]) -> float:
    return plan_speedup(
        profile.layout, profile.latency, fastest_plan(profile.layout, profile.latency, levers)
    )


def _masks(profile: Profile) -> Masks:
    return np.array([sample.plan.mask(profile.layout.depth) for sample in profile.samples])


def _dense(samples: Sequence[Sample]) -> Sample:
    for sample in samples:
        if sample.plan == Plan():
            return sample
    raise InputError("The profile has no sample of the dense model (the empty plan). Make the profile again.")
