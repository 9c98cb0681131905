"""Profile: measure the plans that the predictor is fitted to."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.profile import Profile
from vitprune.core.progress import Deadline, Progress
from vitprune.predictor.walks import single_site_plans, walk_plans
from vitprune.stages.lab import Lab
from vitprune.stages.load import Workload


def start_profile(lab: Lab, with_settings: bool) -> Profile:
    """A profile with its latency table, and no samples yet."""
    workload = lab.workload
    return Profile(
        model=workload.model_name,
        fingerprint=workload.fingerprint,
        data=workload.data_name,
        metric=workload.metric,
        deployment=workload.deployment,
        layout=workload.layout,
        latency=lab.stopwatch.measure_table(with_settings),
        samples=(),
    )


def sample_plans(
    profile: Profile, lab: Lab, save: Callable[[Profile], None], progress: Progress, deadline: Deadline
) -> Profile:
    """Measures each site alone, then MAP's walks in the order that those give. Samples at hand are kept."""
    comparable = (
        each for each in profile.samples if each.origin != "search" and each.recovery == lab.recovery
    )
    samples = {sample.plan: sample for sample in comparable}

    def measure(plan: Plan, on_walk: bool) -> None:
        sample = samples.get(plan) or lab.sample(plan, "site")
        samples[plan] = replace(sample, origin="walk") if on_walk else sample
        save(replace(profile, samples=tuple(samples.values())))

    measure(Plan(), on_walk=True)
    singles = single_site_plans(profile.layout.depth)
    for plan in progress.track("Measuring each site", singles):
        measure(plan, on_walk=False)
    walks = walk_plans(np.array([samples[plan].divergence for plan in singles], dtype=float))
    for plan in progress.track("Measuring MAP's walks", walks):
        if plan in samples or not deadline.passed:
            measure(plan, on_walk=True)
    return replace(profile, samples=tuple(samples.values()))


def check_belongs(profile: Profile, workload: Workload, path: Path | None, progress: Progress) -> None:
    """A profile of another model or deployment would predict confidently, and wrongly."""
    if profile.deployment != workload.deployment:
        raise InputError(
            f"{path} was measured for {profile.deployment}, and this run is for {workload.deployment}. "
            "Give the same deployment flags, or make a new profile."
        )
    if (profile.fingerprint, profile.layout.blocks) != (workload.fingerprint, workload.layout.blocks):
        raise InputError(
            f"{path} was measured on other weights or at another image size ({profile.model}). "
            "Give the same model flags, or make a new profile."
        )
    if profile.metric != workload.metric:
        raise InputError(
            f"{path} measures {profile.metric}, and --data gives {workload.metric}. "
            "Give the same --data, or make a new profile."
        )
    if profile.data != workload.data_name:
        progress.note(
            f"{path} was measured on {profile.data}, so its predictions may not fit {workload.data_name}."
        )
