"""The studies that need weights and images."""

from dataclasses import replace
from typing import Literal

import numpy as np

from vitprune.core.analysis import Criterion, GradientStudy, RecoveryStudy, SiteRecovery
from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Plan
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.probes import single_site_plans
from vitprune.predictor.problem import lowest_first
from vitprune.pruning import criteria
from vitprune.pruning.blocks import Replacement
from vitprune.pruning.trainer import TrainOptions


def gradient_study(evaluator: Evaluator) -> GradientStudy:
    """The gradients at the published masks, which blend attention with zero and a GELU with the identity."""
    pruner, cache = evaluator.workload.pruner, evaluator.teacher.worker.activations()
    pairs = zip(pruner.identity_replacements(), evaluator.replacements, strict=True)
    replacements = [
        Replacement(plain.attention_offset, plain.linear_ffn or fitted.linear_ffn) for plain, fitted in pairs
    ]
    sizes = criteria.gradients(pruner, replacements, cache.calibration_trace[0], cache.calibration.answers)
    attention, gelu = sizes[ATTENTION_SITES], sizes[GELU_SITES]
    ratio = float(np.median(gelu) / max(np.median(attention), np.finfo(float).eps))
    return GradientStudy(tuple(attention.tolist()), tuple(gelu.tolist()), ratio)


def recovery_study(evaluator: Evaluator, options: TrainOptions) -> RecoveryStudy:
    """The recovery of each site. Only the last block's two are finetuned, as in the paper."""
    pruner, teacher = evaluator.workload.pruner, evaluator.teacher
    identities, plans = pruner.identity_replacements(), single_site_plans(len(pruner.blocks))

    def can_be_cut(plan: Plan) -> bool:
        return all(identities[block].linear_ffn for block in plan.gelu)

    def quickly(plan: Plan) -> SiteRecovery:
        score = (
            teacher.worker.activations().score(pruner.view(plan, identities), plan)
            if can_be_cut(plan)
            else None
        )
        cut = score.accuracy if score else None
        return SiteRecovery(*_site(plan), cut, evaluator.sample(plan, "site").accuracy)

    def in_full(plan: Plan) -> SiteRecovery:
        repaired = evaluator.candidate(plan)
        finetuned = evaluator.train(repaired.model, plan, repaired.score, options)[0]
        site = SiteRecovery(*_site(plan), None, repaired.score.accuracy, None, finetuned.accuracy)
        if not can_be_cut(plan):
            return site
        model = pruner.prune(plan, identities)
        cut = teacher.score(model)
        finetuned = evaluator.train(model, plan, cut, options)[0]
        return replace(site, cut=cut.accuracy, cut_and_finetuned=finetuned.accuracy)

    sites = tuple(map(quickly, evaluator.progress.track("Cutting each site", plans)))
    return RecoveryStudy(sites, teacher.dense_score.accuracy, options.epochs, tuple(map(in_full, plans[-2:])))


def criteria_study(evaluator: Evaluator, attention: int, gelu: int, seed: int) -> tuple[Criterion, ...]:
    """Each criterion's plan for these counts, with each kind ranked apart."""
    pruner, cache = evaluator.workload.pruner, evaluator.teacher.worker.activations()
    tokens = cache.calibration_trace[0]
    scores = {
        "learned": evaluator.site_scores(attention, gelu, seed=seed),
        "magnitude": criteria.magnitudes(pruner),
        "gradient": criteria.gradients(pruner, evaluator.replacements, tokens, cache.calibration.answers),
        "entropy": criteria.entropies(pruner, tokens),
    }
    counts = Plan(tuple(range(attention)), tuple(range(gelu))).mask(len(pruner.blocks))
    samples = {
        name: evaluator.sample(Plan.from_mask(lowest_first(each, counts)), "search")
        for name, each in scores.items()
    }
    return tuple(
        Criterion(name, sample.plan, sample.accuracy, sample.divergence or 0.0)
        for name, sample in samples.items()
    )


def _site(plan: Plan) -> tuple[Literal["attention", "gelu"], int]:
    return ("attention", plan.attention[0]) if plan.attention else ("gelu", plan.gelu[0])
