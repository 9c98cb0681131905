"""The studies that need weights and images."""

from dataclasses import replace
from typing import Literal

import numpy as np

from vitprune.core.analysis import Criterion, GradientStudy, RecoveryStudy, SiteRecovery
from vitprune.core.plan import ATTENTION_SITES, GELU_SITES, Plan
from vitprune.core.progress import NO_DEADLINE, Progress
from vitprune.envs.lattice import lowest_first
from vitprune.predictor.walks import single_site_plans
from vitprune.pruning import criteria
from vitprune.pruning.cut import StandIn
from vitprune.pruning.distil import DistilOptions
from vitprune.stages.lab import Lab


def gradient_study(lab: Lab) -> GradientStudy:
    """Toward the published surgery, in which a mask fades attention to nothing and a GELU to the identity."""
    surgeon, judge = lab.workload.surgeon, lab.judge
    pairs = zip(surgeon.identity_stand_ins(), lab.teacher.stand_ins, strict=True)
    stand_ins = [
        StandIn(plain.attention_offset, plain.linear_ffn or fitted.linear_ffn) for plain, fitted in pairs
    ]
    sizes = criteria.gradients(surgeon, stand_ins, judge.calibration_trace[0], judge.calibration.answers)
    attention, gelu = sizes[ATTENTION_SITES], sizes[GELU_SITES]
    ratio = float(np.median(gelu) / max(np.median(attention), np.finfo(float).eps))
    return GradientStudy(tuple(attention.tolist()), tuple(gelu.tolist()), ratio)


def recovery_study(lab: Lab, options: DistilOptions, progress: Progress) -> RecoveryStudy:
    """Only the last block's two sites are finetuned, as in the paper."""
    surgeon, teacher = lab.workload.surgeon, lab.teacher
    identities, plans = surgeon.identity_stand_ins(), single_site_plans(len(surgeon.blocks))

    def can_be_cut(plan: Plan) -> bool:
        return all(identities[block].linear_ffn for block in plan.gelu)

    def quickly(plan: Plan) -> SiteRecovery:
        cut = lab.judge.score_unrepaired(plan, identities).accuracy if can_be_cut(plan) else None
        return SiteRecovery(*_site(plan), cut, lab.sample(plan, "site").accuracy)

    def in_full(plan: Plan) -> SiteRecovery:
        repaired = teacher.repair(plan)
        finetuned = teacher.train(repaired.model, None, repaired.score, options).score
        site = SiteRecovery(*_site(plan), None, repaired.score.accuracy, None, finetuned.accuracy)
        if not can_be_cut(plan):
            return site
        model = surgeon.cut(plan, identities)
        cut = teacher.score(model)
        finetuned = teacher.train(model, None, cut, options).score
        return replace(site, cut=cut.accuracy, cut_and_finetuned=finetuned.accuracy)

    sites = tuple(map(quickly, progress.track("Cutting each site", plans)))
    return RecoveryStudy(sites, teacher.dense_score.accuracy, options.epochs, tuple(map(in_full, plans[-2:])))


def criteria_study(lab: Lab, attention: int, gelu: int, seed: int) -> tuple[Criterion, ...]:
    """Every criterion removes these counts, and ranks each kind apart."""
    surgeon, tokens = lab.workload.surgeon, lab.judge.calibration_trace[0]
    scores = {
        "learned": lab.site_scores(attention, gelu, seed, NO_DEADLINE),
        "magnitude": criteria.magnitudes(surgeon),
        "gradient": criteria.gradients(surgeon, lab.teacher.stand_ins, tokens, lab.judge.calibration.answers),
        "entropy": criteria.entropies(surgeon, tokens),
    }
    counts = Plan(tuple(range(attention)), tuple(range(gelu))).mask(len(surgeon.blocks))
    samples = {
        name: lab.sample(Plan.from_mask(lowest_first(each, counts)), "search")
        for name, each in scores.items()
    }
    return tuple(
        Criterion(name, sample.plan, sample.accuracy, sample.divergence or 0.0)
        for name, sample in samples.items()
    )


def _site(plan: Plan) -> tuple[Literal["attention", "gelu"], int]:
    return ("attention", plan.attention[0]) if plan.attention else ("gelu", plan.gelu[0])
