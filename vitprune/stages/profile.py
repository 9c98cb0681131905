"""Profile: measure the plans that the predictor is fitted to."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import Profile, Sample
from vitprune.core.progress import Deadline, Progress
from vitprune.predictor.walks import single_site_plans, three_walks, walk_plans
from vitprune.pruning.cut import Surgeon
from vitprune.pruning.distil import DistilOptions
from vitprune.pruning.inherit import cut_further
from vitprune.pruning.score import Score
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
        images=lab.images_id,
    )


def sample_plans(
    profile: Profile, lab: Lab, save: Callable[[Profile], None], progress: Progress, deadline: Deadline
) -> Profile:
    """Measures each site alone, then MAP's walks in the order that those give. Samples at hand are kept.

    With borrowed samples, only the dense model is measured.
    """
    comparable = (
        each for each in profile.samples if each.origin != "search" and each.recovery == lab.recovery
    )
    samples = {sample.plan: sample for sample in comparable}

    def measure(plan: Plan, on_walk: bool) -> None:
        sample = samples.get(plan) or lab.sample(plan, "site")
        samples[plan] = replace(sample, origin="walk") if on_walk else sample
        save(replace(profile, samples=tuple(samples.values())))

    measure(Plan(), on_walk=True)
    if profile.borrowed:
        return replace(profile, samples=tuple(samples.values()))
    for plan in progress.track("Measuring each site", single_site_plans(profile.layout.depth)):
        measure(plan, on_walk=False)
    walks = walk_plans(_site_harm(samples.values(), profile.layout.depth))
    for plan in progress.track("Measuring MAP's walks", walks):
        if plan in samples or not deadline.passed:
            measure(plan, on_walk=True)
    return replace(profile, samples=tuple(samples.values()))


def train_walks(
    profile: Profile, lab: Lab, options: DistilOptions, save: Callable[[Profile], None], progress: Progress
) -> Profile:
    """BoundaryDPT's own sampling: each step cuts the last one's weights, unrepaired, and finetunes them."""
    teacher, recovery = lab.teacher, f"{options.epochs:g} epochs at each step, on inherited weights"

    def sample(plan: Plan, score: Score) -> Sample:
        return Sample(plan, score.accuracy, score.divergence, "walk", recovery, profile.fingerprint)

    samples = {each.plan: each for each in profile.trained_walks or () if each.recovery == recovery}
    samples.setdefault(Plan(), sample(Plan(), teacher.dense_score))
    for walk in three_walks(_site_harm(profile.borrowed or profile.samples, profile.layout.depth)):
        if not samples.keys() >= set(walk):
            model = Surgeon(lab.workload.surgeon.dense).blank(Plan())
            for plan in progress.track("Training along a walk", walk):
                cut_further(model, plan, teacher.stand_ins)
                trained = teacher.train(model, None, teacher.score(model), replace(options, checks=1))
                samples[plan] = sample(plan, trained.score)
        profile = replace(profile, trained_walks=tuple(samples.values()))
        save(profile)
    return profile


def borrowed_samples(other: Profile, depth: int, path: Path) -> tuple[Sample, ...]:
    if other.layout.depth != depth:
        raise InputError(
            f"--map-from {path} has {other.layout.depth} blocks, and this model {depth}. "
            "Name a model of the same depth, or leave the flag out."
        )
    return tuple(each for each in other.borrowed or other.samples if each.plan.setting == Plan())


def _site_harm(samples: Iterable[Sample], depth: int) -> Floats:
    """A site that was not measured alone comes last."""
    divergence = {sample.plan: sample.divergence for sample in samples}
    return np.array([divergence.get(plan) for plan in single_site_plans(depth)], dtype=float)


def check_belongs(
    profile: Profile, workload: Workload, path: Path | None, progress: Progress, has_table: bool = False
) -> None:
    """A profile of another model or deployment would predict confidently, and wrongly.

    A run that `has_table` takes none of the profile's timings.
    """
    if profile.timed_on and not has_table:
        raise InputError(
            f"{path} holds the timings of another machine ({profile.timed_on}). "
            "Give its --latency-table as well, or make a new profile."
        )
    if profile.deployment != workload.deployment and not has_table:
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
