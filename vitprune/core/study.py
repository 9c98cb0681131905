"""A study: the real evaluations that one searcher has had."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from vitprune.core.plan import Plan
from vitprune.core.profile import ImagePasses, Sample
from vitprune.core.progress import SILENT, Progress


@dataclass(frozen=True)
class Status:
    """The state of a study.

    Attributes:
        claimed: Every plan that takes a place in the budget, however its evaluation ended.
        abandoned: The plans whose worker died.
        is_busy: Whether another worker is evaluating a plan.
    """

    claimed: Collection[Plan]
    abandoned: Sequence[Plan] = ()
    is_busy: bool = False


@dataclass(frozen=True)
class Screening:
    """Cheap real evaluations: `measure` gives a plan's error with no repair, and on few images."""

    measure: Callable[[Plan], float]
    passes: ImagePasses
    errors: dict[Plan, float] = field(default_factory=dict)

    def best(self, plans: Sequence[Plan]) -> Plan:
        """The best of as many of the first plans as one evaluation's image passes allow."""
        plans = plans[: self.passes.evaluation // self.passes.screening]
        self.errors.update({plan: self.measure(plan) for plan in plans if plan not in self.errors})
        return min(plans, key=self.errors.__getitem__)


class Study:
    """The real evaluations of one searcher, in this process alone."""

    screening: Screening | None = None

    def __init__(self, name: str, evaluate: Callable[[Plan], Sample], progress: Progress = SILENT) -> None:
        self.name, self.evaluate, self.progress = name, evaluate, progress
        self.samples: dict[Plan, Sample] = {}

    @property
    def screened_evaluations(self) -> float:
        """The image passes of its screening, in whole evaluations."""
        screening = self.screening
        return (
            len(screening.errors) * screening.passes.screening / screening.passes.evaluation
            if screening
            else 0
        )

    def status(self) -> Status:
        return Status(tuple(self.samples))

    def attempt(self, plan: Plan, budget: int) -> bool:
        """Evaluates the plan, unless another worker has claimed it or the last place in the budget."""
        self.record(self.evaluate(plan))
        return True

    def record(self, sample: Sample) -> None:
        self.samples[sample.plan] = sample
        best = max(each.accuracy for each in self.samples.values())
        self.progress.scalar("search/best_measured", best, len(self.samples))
