"""The samples that ViTPrune-v0's predictors are fitted to: single sites, and BoundaryDPT's walks."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.profile import Origin, Profile, Sample
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.probes import single_site_plans, site_errors, site_groups, three_walks, walk_plans
from vitprune.pruning.blocks import ConstantBranch, Replacement
from vitprune.pruning.families import adapt
from vitprune.pruning.families.layers import fused_ffn
from vitprune.pruning.levers.depth import remove_sites
from vitprune.pruning.metrics import Score
from vitprune.pruning.pruner import Pruner
from vitprune.pruning.trainer import TrainOptions

Save = Callable[[Profile], None]


def reuse_samples(profile: Profile, evaluator: Evaluator) -> Profile:
    """Hands the evaluator the samples that it would only measure again."""
    if profile.images != evaluator.images_digest or profile.base != Plan():
        # This run's samples will join those of other images, and no later run may take either over.
        return replace(profile, images=None)
    alike = (each for each in profile.samples if each.recovery == evaluator.repair_name)
    evaluator.known |= {each.plan: each for each in alike if each.logit_error is not None}
    return profile


def sample_sites(profile: Profile, evaluator: Evaluator, save: Save, walks: bool = True) -> Profile:
    """Scores the uncut model and, with `walks`, each site alone and then MAP's walks in their order.

    Samples at hand are kept. Borrowed ones take the place of the sites' and the walks'.
    """
    samples = {
        each.plan: each for each in profile.samples if not walks or each.recovery == evaluator.repair_name
    }

    def measure(sites: Plan, origin: Origin) -> None:
        nonlocal profile
        plan = replace(sites, image_size=profile.base.image_size)
        samples[plan] = replace(samples.get(plan) or evaluator.sample(plan), origin=origin)
        profile = replace(profile, samples=tuple(samples.values()), accuracy=samples[profile.base].accuracy)
        save(profile := replace(profile, groups=site_groups(profile)))

    measure(Plan(), "walk")
    if walks and not profile.borrowed:
        for plan in evaluator.progress.track("Trying each layer's removal", single_site_plans(profile.depth)):
            measure(plan, "site")
        for plan in evaluator.progress.track(
            "Sampling plans for MAP", walk_plans(site_errors(profile))[: evaluator.budget.probes]
        ):
            measure(plan, "walk")
    return profile


def train_walks(profile: Profile, evaluator: Evaluator, options: TrainOptions, save: Save) -> Profile:
    """BoundaryDPT's own sampling: each step cuts the last one's weights, unrepaired, and finetunes them."""
    teacher, recovery = evaluator.teacher, f"{options.epochs:g} epochs at each step, on inherited weights"

    def sample(plan: Plan, score: Score) -> Sample:
        return Sample(plan, score.accuracy, score.divergence, "walk", recovery, profile.fingerprint)

    samples = {each.plan: each for each in profile.trained_walks or () if each.recovery == recovery}
    samples.setdefault(Plan(), sample(Plan(), teacher.dense_score))
    for walk in three_walks(site_errors(profile)):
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
    if other.depth != depth:
        raise InputError(
            f"--map-from {path} has {other.depth} blocks, and this model {depth}. "
            "Name a model of the same depth, or leave the flag out."
        )
    own = (
        replace(each, plan=replace(each.plan, image_size=None))
        for each in other.samples
        if each.plan.setting == other.base
    )
    return other.borrowed or tuple(own)
