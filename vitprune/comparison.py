"""The choice among the searchers' best plans, and the comparison of the lead searcher with the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.result import FrontPoint, Result, SearcherResult
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Candidate, Evaluator


@dataclass(frozen=True)
class Finding:
    """One searcher's best plan.

    Attributes:
        shortfall: 0 if the plan should meet the target.
        priority: Its predicted value, where that is not its accuracy; greater is better.
    """

    result: SearcherResult
    shortfall: float
    priority: float = 0.0
    predicted_drop_points: float = 0.0
    samples: tuple[Sample, ...] = ()
    front: tuple[FrontPoint, ...] = ()


@dataclass(frozen=True)
class Choice:
    """The outcome of a search. `candidate` is the winner's repaired model, if there were weights."""

    winner: Finding
    searchers: tuple[SearcherResult, ...]
    comparison: str | None
    candidate: Candidate | None
    front: tuple[FrontPoint, ...]

    def added_to(self, result: Result) -> Result:
        """The result with the search's figures, and with its predictions beside any measurements."""
        winner, speedup, drop = self.winner, result.speedup, result.drop_points
        return replace(
            result,
            found_by=winner.result.name,
            searchers=self.searchers,
            comparison=self.comparison,
            front=self.front,
            speedup=speedup
            and replace(speedup, predicted=None if result.on_target else winner.result.speedup),
            drop_points=drop and replace(drop, predicted=winner.predicted_drop_points),
        )


def choose(findings: Sequence[Finding], target: Target, evaluator: Evaluator | None) -> Choice:
    """Repairs each searcher's plan in full, and takes the best on the selection split."""
    plans = dict.fromkeys(each.result.plan for each in findings)
    # A plan that is compared with no other need not be quantized before its finetuning.
    repaired = {plan: evaluator.candidate(plan, len(plans) == 1) for plan in plans} if evaluator else {}

    def rank(finding: Finding) -> tuple[float, ...]:
        result = finding.result
        accuracy = repaired[result.plan].score.rank if repaired else (result.predicted_accuracy,)
        return (-finding.shortfall, finding.priority, *accuracy)

    winner = max(findings, key=rank)
    comparison = None
    if len(findings) > 1:
        comparison = _compare(findings[0], max(findings[1:], key=rank), target, repaired)
    accuracy = {plan: candidate.score.accuracy for plan, candidate in repaired.items()}
    searchers = tuple(
        replace(each.result, selection_accuracy=accuracy.get(each.result.plan)) for each in findings
    )
    return Choice(winner, searchers, comparison, repaired.get(winner.result.plan), findings[0].front)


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
    if lead.priority:
        return sentence(
            lead.priority - rival.priority,
            f"a value of {lead.priority:.2f} against {rival.priority:.2f}, predicted",
        )
    if not repaired:
        points = round(ours.predicted_accuracy - theirs.predicted_accuracy, 2)
        return sentence(points, f"{points:+.2f} points, predicted")
    our_score, their_score = repaired[ours.plan].score, repaired[theirs.plan].score
    images = f"{len(our_score.divergences):,} selection images"
    if not our_score.has_labels:
        own, other = our_score.logit_error, their_score.logit_error
        return sentence(
            other - own, f"an output error of {own:.3g} against {other:.3g}, measured on {images}"
        )
    if len(our_score.correct) < len(our_score.divergences):
        points = our_score.accuracy - their_score.accuracy
        return sentence(points, f"{points:+.1f} points of the metric, measured on {images}")
    gain = drop_interval(our_score.correct, their_score.correct)
    chance = ", which chance could explain" if gain.low <= 0 <= gain.high else ""
    interval = f"95% interval {gain.low:+.1f} to {gain.high:+.1f}"
    return sentence(gain.measured, f"{gain.measured:+.1f} points measured on {images} ({interval}){chance}")
