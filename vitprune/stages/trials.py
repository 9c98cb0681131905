"""Real evaluations of one searcher's proposals, and the pick among them."""

import math
from collections.abc import Iterable, Sequence

from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import Deadline, Progress
from vitprune.stages.lab import Lab

# The verdict needs the low end of a fresh timing to reach the target, so the search aims above it,
# and a plan must clear it by a little in a trial timing.
AIM_MARGIN = 1.03
TRIAL_MARGIN = 1.02
PLANS_TIMED = 3


class Trials:
    """`tried` holds None for a plan that was given up after a few images."""

    def __init__(self, name: str, lab: Lab, progress: Progress) -> None:
        self._name, self._lab, self._progress = name, lab, progress
        self.tried: dict[Plan, Sample | None] = {}

    @property
    def samples(self) -> tuple[Sample, ...]:
        return tuple(filter(None, self.tried.values()))

    def evaluate(self, plan: Plan) -> Sample:
        sample = self.tried[plan] = self._lab.sample(plan, "search")
        self._log_best()
        return sample

    def rank(self, plans: Iterable[Plan], deadline: Deadline) -> list[Plan]:
        """The most faithful first. Those that were given up, or that no time was left for, come last."""
        plans, best = list(dict.fromkeys(plans)), None
        for plan in self._progress.track(f"Evaluating {self._name}'s plans", plans):
            if best is not None and deadline.passed:
                break
            score = self._lab.score(plan, rival=best)
            self.tried[plan] = self._lab.sample(plan, "search") if score else None
            if score and (best is None or score.logit_error < best.logit_error):
                best = score
            self._log_best()
        return sorted(plans, key=lambda plan: sample.error if (sample := self.tried.get(plan)) else math.inf)

    def _log_best(self) -> None:
        most = max(sample.accuracy for sample in self.samples)
        self._progress.scalar(f"search/{self._name}_best_measured", most, len(self.tried))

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
        self.tried[pick] = self._lab.sample(pick, "search")
        return pick, measured[pick]
