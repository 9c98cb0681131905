"""Choosing among the searchers' plans, and saying how the lead searcher did."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Plan
from vitprune.core.progress import NO_DEADLINE, Deadline
from vitprune.core.result import FrontPoint, SearcherResult
from vitprune.core.target import Target
from vitprune.stages.recovery import Candidate, Teacher
from vitprune.stages.search import Finding

# A full repair does not close a gap in divergence as wide as this.
HOPELESS_RATIO, HOPELESS_NATS = 4, 0.5


@dataclass(frozen=True)
class Choice:
    """`candidate` is the winner's repaired model, where there were weights to repair."""

    winner: Finding
    searchers: tuple[SearcherResult, ...]
    comparison: str | None
    candidate: Candidate | None
    front: tuple[FrontPoint, ...]


def choose(
    findings: Sequence[Finding], target: Target, teacher: Teacher | None, deadline: Deadline = NO_DEADLINE
) -> Choice:
    """Repairs in full the contenders that there is time for, and takes the best on the selection split."""
    repaired: dict[Plan, Candidate] = {}
    for plan in contenders(findings, target):
        if teacher and not (repaired and deadline.passed):
            repaired[plan] = teacher.repair(plan)

    def rank(finding: Finding) -> tuple[float, ...]:
        result, candidate = finding.result, repaired.get(finding.result.plan)
        without_repair = (-math.inf, -finding.divergence) if teacher else (result.predicted_accuracy,)
        accuracy = candidate.score.rank if candidate else without_repair
        return (-finding.shortfall, result.speedup if target.wants_fastest else 0, *accuracy)

    winner = max(findings, key=rank)
    comparison = None
    if len(findings) > 1:
        comparison = _compare(findings[0], max(findings[1:], key=rank), target, repaired)
    accuracy = {plan: candidate.score.accuracy for plan, candidate in repaired.items()}
    searchers = tuple(
        replace(each.result, selection_accuracy=accuracy.get(each.result.plan)) for each in findings
    )
    return Choice(winner, searchers, comparison, repaired.get(winner.result.plan), findings[0].front)


def contenders(findings: Sequence[Finding], target: Target) -> list[Plan]:
    """The plans that are worth a full repair, which takes minutes on a large model. The likeliest first."""
    findings = sorted(findings, key=lambda each: (each.shortfall, each.divergence))
    bound = math.inf if target.wants_fastest else HOPELESS_RATIO * findings[0].divergence + HOPELESS_NATS
    return list(dict.fromkeys(each.result.plan for each in findings if each.divergence <= bound))


def _compare(lead: Finding, rival: Finding, target: Target, repaired: dict[Plan, Candidate]) -> str:
    ours, theirs = lead.result, rival.result

    def sentence(advantage: float, detail: str) -> str:
        verb = "beat" if advantage > 0 else "lost to" if advantage < 0 else "tied with"
        return f"{ours.name.upper()} {verb} {theirs.name.upper()}, the best of the others: {detail}."

    if ours.plan == theirs.plan:
        return sentence(0, "both chose the same plan")
    if lead.shortfall != rival.shortfall:
        return sentence(rival.shortfall - lead.shortfall, "they are not equally near the target")
    if target.wants_fastest:
        return sentence(
            ours.speedup - theirs.speedup, f"{ours.speedup:.2f}x against {theirs.speedup:.2f}x, predicted"
        )
    if not repaired:
        points = round(ours.predicted_accuracy - theirs.predicted_accuracy, 2)
        return sentence(points, f"{points:+.2f} points, predicted")
    if not {ours.plan, theirs.plan} <= repaired.keys():
        divergences = (
            f"a divergence of {lead.divergence:.3f} against {rival.divergence:.3f} from the dense model"
        )
        return sentence(rival.divergence - lead.divergence, f"{divergences}, measured after the quick repair")
    our_score, their_score = repaired[ours.plan].score, repaired[theirs.plan].score
    if not our_score.has_labels:
        own, other = our_score.logit_error, their_score.logit_error
        return sentence(
            other - own, f"an output error of {own:.3g} against {other:.3g}, measured on the selection images"
        )
    gain = drop_interval(our_score.correct, their_score.correct)
    chance = ", which chance could explain" if gain.low <= 0 <= gain.high else ""
    interval = f"95% interval {gain.low:+.1f} to {gain.high:+.1f}"
    return sentence(
        gain.measured, f"{gain.measured:+.1f} points measured on the selection images ({interval}){chance}"
    )
