"""The samples that ViTPrune-v0's predictors are fitted to: single sites, and BoundaryDPT's walks."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from vitprune.core.errors import InputError
from vitprune.core.plan import Floats, Plan
from vitprune.core.profile import LatencyTable, Profile, Sample
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.sites.walks import single_site_plans, three_walks, walk_plans
from vitprune.pruning.blocks import ConstantBranch, Replacement
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import fused_ffn
from vitprune.pruning.levers.depth import remove_sites
from vitprune.pruning.metrics import Score
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.trainer import TrainOptions

Save = Callable[[Profile], None]


def start_profile(evaluator: Evaluator) -> Profile:
    """A profile with no costs and no samples yet."""
    workload = evaluator.workload
    assert workload.layout
    return Profile(
        model=workload.model_name,
        fingerprint=workload.fingerprint,
        data=workload.splits.name,
        metric=workload.metric_name,
        deployment=workload.deployment,
        layout=workload.layout,
        latency=LatencyTable(()),
        samples=(),
        images=evaluator.images_digest,
    )


def reuse_samples(profile: Profile, evaluator: Evaluator) -> Profile:
    """Hands the evaluator the samples that it would only measure again."""
    if profile.images != evaluator.images_digest:
        # This run's samples will join those of other images, and no later run may take either over.
        return replace(profile, images=None)
    alike = (each for each in profile.samples if each.recovery == evaluator.repair_name)
    evaluator.known |= {each.plan: each for each in alike if each.logit_error is not None}
    return profile


def sample_plans(profile: Profile, evaluator: Evaluator, save: Save) -> Profile:
    """Measures each site alone, then MAP's walks in the order that those give. Samples at hand are kept.

    With borrowed samples, only the dense model is measured.
    """
    comparable = (
        each for each in profile.samples if each.origin != "search" and each.recovery == evaluator.repair_name
    )
    samples = {sample.plan: sample for sample in comparable}

    def measure(plan: Plan, on_walk: bool) -> None:
        sample = samples.get(plan) or evaluator.sample(plan, "site")
        samples[plan] = replace(sample, origin="walk") if on_walk else sample
        save(replace(profile, samples=tuple(samples.values())))

    measure(Plan(), on_walk=True)
    if profile.borrowed:
        return replace(profile, samples=tuple(samples.values()))
    for plan in evaluator.progress.track("Measuring each site", single_site_plans(profile.layout.depth)):
        measure(plan, on_walk=False)
    walks = walk_plans(_site_errors(samples.values(), profile.layout.depth))
    for plan in evaluator.progress.track("Measuring MAP's walks", walks[: evaluator.budget.probes]):
        measure(plan, on_walk=True)
    return replace(profile, samples=tuple(samples.values()))


def train_walks(profile: Profile, evaluator: Evaluator, options: TrainOptions, save: Save) -> Profile:
    """BoundaryDPT's own sampling: each step cuts the last one's weights, unrepaired, and finetunes them."""
    teacher, recovery = evaluator.teacher, f"{options.epochs:g} epochs at each step, on inherited weights"

    def sample(plan: Plan, score: Score) -> Sample:
        return Sample(plan, score.accuracy, score.divergence, "walk", recovery, profile.fingerprint)

    samples = {each.plan: each for each in profile.trained_walks or () if each.recovery == recovery}
    samples.setdefault(Plan(), sample(Plan(), teacher.dense_score))
    for walk in three_walks(_site_errors(profile.borrowed or profile.samples, profile.layout.depth)):
        if not samples.keys() >= set(walk):
            model = Pruner(evaluator.workload.dense).prune(Plan())
            for plan in evaluator.progress.track("Training along a walk", walk):
                remove_further(model, plan, evaluator.replacements)
                score, _ = evaluator.train(model, plan, teacher.score(model), options)
                samples[plan] = sample(plan, score)
        profile = replace(profile, trained_walks=tuple(samples.values()))
        save(profile)
    return profile


def remove_further(model: nn.Module, plan: Plan, fitted: Sequence[Replacement]) -> None:
    """Removes in place those of the plan's sites that are left. Only a gated FFN takes a fitted layer."""
    for index, (block, own) in enumerate(zip(adapt(model).blocks, fitted, strict=True)):
        attention = () if isinstance(block.attn, ConstantBranch) else plan.attention
        gelu = () if isinstance(block.mlp, nn.Linear) else plan.gelu
        linear = fused_ffn(block.mlp) or copy.deepcopy(own.linear_ffn)
        remove_sites(block, index, Plan(attention, gelu), Replacement(0 * own.attention_offset, linear))


def borrowed_samples(other: Profile, depth: int, path: Path) -> tuple[Sample, ...]:
    if other.layout.depth != depth:
        raise InputError(
            f"--map-from {path} has {other.layout.depth} blocks, and this model {depth}. "
            "Name a model of the same depth, or leave the flag out."
        )
    return tuple(each for each in other.borrowed or other.samples if each.plan.setting == Plan())


def _site_errors(samples: Iterable[Sample], depth: int) -> Floats:
    """A site that was not measured alone comes last."""
    divergence = {sample.plan: sample.divergence for sample in samples}
    return np.array([divergence.get(plan) for plan in single_site_plans(depth)], dtype=float)
