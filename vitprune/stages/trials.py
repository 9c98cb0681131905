"""Real evaluations of one searcher's proposals, and the pick among them."""

from collections.abc import Iterable, Sequence

from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import Deadline, Progress
from vitprune.pruning.score import Score
from vitprune.stages.lab import Lab

# The verdict needs the low end of a fresh timing to reach the target, so the search aims above it,
# and a plan must clear it by a little in a trial timing.
AIM_MARGIN = 1.03
TRIAL_MARGIN = 1.02
PLANS_TIMED = 3


class Trials:
    """`scores` holds None for a plan that was given up after a few images."""

    def __init__(self, name: str, lab: Lab, progress: Progress) -> None:
        self._name, self._lab, self._progress = name, lab, progress
        self.scores: dict[Plan, Score | None] = {}

    @property
    def samples(self) -> tuple[Sample, ...]:
        return tuple(self._lab.sample(plan, "search") for plan, score in self.scores.items() if score)

    def rank(self, plans: Iterable[Plan], deadline: Deadline) -> list[Plan]:
        """The most faithful first. Those that were given up, or that no time was left for, come last."""
        plans, best = list(dict.fromkeys(plans)), None
        for plan in self._progress.track(f"Evaluating {self._name}'s plans", plans):
            if best is not None and deadline.passed:
                break
            score = self.scores[plan] = self._lab.score(plan, rival=best)
            if score and (best is None or score.logit_error < best.logit_error):
                best = score
            most = max(each.accuracy for each in self.scores.values() if each)
            self._progress.scalar(f"search/{self._name}_best_measured", most, len(self.scores))
        return sorted(plans, key=self._logit_error)

    def _logit_error(self, plan: Plan) -> float:
        score = self.scores.get(plan)
        return score.logit_error if score else float("inf")

    def speedup(self, plan: Plan) -> float:
        return self._lab.stopwatch.speedup(plan).measured

    def first_fast_enough(self, plans: Sequence[Plan], speedup: float) -> tuple[Plan, float]:
        """With its measured speed-up. If none of the first few is, the fastest of those."""
        measured = {}
        for plan in plans[:PLANS_TIMED]:
            measured[plan] = self.speedup(plan)
            if measured[plan] >= speedup:
                break
        pick = max(measured, key=measured.__getitem__)
        self.scores[pick] = self._lab.score(pick)
        return pick, measured[pick]
