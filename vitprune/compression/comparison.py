"""The choice among the searchers' best plans, and the comparison of the lead searcher with the others."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vitprune.core.intervals import drop_interval, mean_interval, widened
from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.result import Estimate, FrontPoint, Result, SearcherResult
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.report.wording import searcher_name

# The standard deviations in half of a 95% interval, and the usual error of a predicted speed-up.
NORMAL_95, SPEEDUP_ERROR_PERCENT = 1.96, 2.0


@dataclass(frozen=True)
class Finding:
    """One searcher's best plan.

    Attributes:
        shortfall: 0 if the plan should meet the target.
        priority: Its predicted value, where that is not its accuracy; greater is better.
        error_points: The standard deviation of its predicted accuracy.
    """

    result: SearcherResult
    shortfall: float
    priority: float = 0.0
    predicted_drop_points: float = 0.0
    samples: tuple[Sample, ...] = ()
    front: tuple[FrontPoint, ...] = ()
    error_points: float = 0.0


@dataclass(frozen=True)
class Choice:
    """The outcome of a search. `candidate` is the winner's repaired model, if there were weights."""

    winner: Finding
    searchers: tuple[SearcherResult, ...]
    comparison: str | None
    candidate: Candidate | None
    front: tuple[FrontPoint, ...]
    samples: tuple[Sample, ...]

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
    comparison = " ".join(_compare(findings[0], each, target, repaired) for each in findings[1:]) or None
    accuracy = {plan: candidate.score.accuracy for plan, candidate in repaired.items()}
    searchers = tuple(
        replace(each.result, selection_accuracy=accuracy.get(each.result.plan)) for each in findings
    )
    samples = tuple(sample for each in findings for sample in each.samples)
    return Choice(winner, searchers, comparison, repaired.get(winner.result.plan), findings[0].front, samples)


def _compare(lead: Finding, rival: Finding, target: Target, repaired: dict[Plan, Candidate]) -> str:
    """Returns a sentence on how the lead searcher did against one other.

    A gap within its interval is a tie.
    """
    ours, theirs = lead.result, rival.result

    def sentence(sign: float, detail: str) -> str:
        verb = "beat" if sign > 0 else "lost to" if sign < 0 else "tied with"
        opening = searcher_name(ours.name).replace("greedy search", "Greedy search")
        return f"{opening} {verb} {searcher_name(theirs.name)}: {detail}."

    if ours.plan == theirs.plan:
        return sentence(0, "both chose the same plan")
    if lead.shortfall != rival.shortfall:
        return sentence(rival.shortfall - lead.shortfall, "they are not equally near the target")
    gain, unit = _gain(lead, rival, target, repaired)
    detail = f"{gain.measured:+z.2f}{unit} (95% interval {gain.low:+z.2f} to {gain.high:+z.2f})"
    return sentence(int(gain.low > 0) - int(gain.high < 0), detail)


def _gain(
    lead: Finding, rival: Finding, target: Target, repaired: dict[Plan, Candidate]
) -> tuple[Estimate, str]:
    """Returns what the lead searcher's plan gains on another's, and the words for its unit."""
    ours, theirs = lead.result, rival.result

    def predicted(gain: float, error: float = math.hypot(lead.error_points, rival.error_points)) -> Estimate:
        return Estimate(gain, gain - NORMAL_95 * error, gain + NORMAL_95 * error)

    if target.wants_fastest:
        percent = 100 * (ours.speedup / theirs.speedup - 1)
        return predicted(percent, SPEEDUP_ERROR_PERCENT), "% of speed, predicted"
    if lead.priority:
        return predicted(lead.priority - rival.priority), " of the reward, predicted"
    if not repaired:
        return predicted(ours.predicted_accuracy - theirs.predicted_accuracy), " points, predicted"
    own, other = repaired[ours.plan].score, repaired[theirs.plan].score
    images = len(own.divergences)
    basis = f", measured on {images:,} validation images"
    if not own.has_labels:
        less = 100 * (other.logit_errors - own.logit_errors) / max(other.logit_errors.mean(), 1e-12)
        return mean_interval(less), f"% less error of the outputs{basis}"
    if len(own.correct) < images:
        # A metric is one figure for all the images. It is taken to vary as top-1 would, if no answer were
        # shared.
        spread = math.sqrt(sum(each.accuracy * max(100 - each.accuracy, 0) for each in (own, other)) / images)
        gain = widened(predicted(own.accuracy - other.accuracy, spread), images)
        return gain, f" points of the metric{basis}"
    return drop_interval(own.correct, other.correct), f" points{basis}"
