"""Choosing among the searchers' plans, and saying how the lead searcher did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Plan
from vitprune.core.result import SearcherResult
from vitprune.core.target import Target
from vitprune.stages.recovery import Candidate, Teacher
from vitprune.stages.search import Finding


@dataclass(frozen=True)
class Choice:
    """`candidate` is the winner's repaired model, where there were weights to repair."""

    winner: Finding
    searchers: tuple[SearcherResult, ...]
    comparison: str | None
    candidate: Candidate | None


def choose(findings: Sequence[Finding], target: Target, teacher: Teacher | None) -> Choice:
    """Repairs each searcher's plan in full, and takes the best on the selection split."""
    repaired: dict[Plan, Candidate] = {}
    if teacher:
        repaired = {
            plan: teacher.repair(plan) for plan in dict.fromkeys(each.result.plan for each in findings)
        }

    def rank(finding: Finding) -> tuple[float, ...]:
        result = finding.result
        accuracy = repaired[result.plan].score.rank if repaired else (result.predicted_accuracy,)
        return (-finding.shortfall, result.speedup if target.wants_fastest else 0, *accuracy)

    winner = max(findings, key=rank)
    comparison = None
    if len(findings) > 1:
        comparison = _compare(findings[0], max(findings[1:], key=rank), target, repaired)
    searchers = tuple(
        replace(
            each.result, selection_accuracy=repaired[each.result.plan].score.accuracy if repaired else None
        )
        for each in findings
    )
    return Choice(winner, searchers, comparison, repaired.get(winner.result.plan))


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
    gain = drop_interval(repaired[ours.plan].score.correct, repaired[theirs.plan].score.correct)
    chance = ", which chance could explain" if gain.low <= 0 <= gain.high else ""
    interval = f"95% interval {gain.low:+.1f} to {gain.high:+.1f}"
    return sentence(
        gain.measured, f"{gain.measured:+.1f} points measured on the selection images ({interval}){chance}"
    )
