"""The search loop: a searcher proposes, the proposals are really evaluated, and the predictor is refitted."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.core.errors import VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.profile import ImagePasses, Sample
from vitprune.core.progress import SILENT, Progress
from vitprune.predictor.base import Problem

POLL_SECONDS = 1.0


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
        self.progress.scalar(f"search/{self.name}_best_measured", best, len(self.samples))


def search_loop(
    searcher: Searcher,
    fit: Callable[[Collection[Sample]], Problem],
    study: Study,
    evaluations: int,
) -> list[Plan]:
    """The study's plans, best first, after `evaluations` more. `fit` gives the problem for its samples.

    The loop ends early once only plans that miss are left.
    Screening counts against `evaluations`, by its image passes.
    """
    budget, picks = len(study.samples) + evaluations, list[Plan]()
    has_searched = is_exhausted = False
    screened = study.screened_evaluations
    while True:
        status = study.status()
        spent = len(status.claimed) + math.ceil(round(study.screened_evaluations - screened, 9))
        left = 0 if is_exhausted else budget - spent
        picks = [plan for plan in picks if plan not in status.claimed]
        if not has_searched or (left > 0 and not (picks or status.abandoned)):
            picks = _round(searcher, fit(study.samples.values()), study, status.claimed, left)
            has_searched, is_exhausted = True, not picks
        elif status.abandoned or left > 0:
            plan = (status.abandoned or picks)[0]
            if not study.attempt(plan, budget):
                time.sleep(POLL_SECONDS)
            elif status.abandoned:
                study.progress.note(
                    f"A worker stopped while it evaluated a plan ({plan}), so this one took it up."
                )
        elif status.is_busy:
            time.sleep(POLL_SECONDS)
        else:
            break
    if not study.samples:
        raise VitpruneError(
            "Every plan in the study stopped its workers. Read their errors, and choose a new --study-name."
        )
    return _best_first(fit(study.samples.values()), list(study.samples.values()))


def _round(
    searcher: Searcher,
    problem: Problem,
    study: Study,
    claimed: Collection[Plan],
    left: int,
) -> list[Plan]:
    """The plans to evaluate: the best proposals and then, where there is room, the most uncertain one.

    For a searcher that `screens`, it is one plan: once there is an incumbent, the screening's best.
    """

    def any_meets(plans: Collection[Plan]) -> bool:
        return any(problem.predict(problem.encode(plan)).shortfall == 0 for plan in plans)

    per_round, left = 1 if searcher.screens else problem.evaluations_per_round, max(left, 1)
    count = min(left, per_round)
    searcher.incumbent = _best_first(problem, list(study.samples.values()))[0] if study.samples else None
    plans, best = searcher.propose(problem, claimed), max(count - 1, 1)
    others = sorted(plans[best:], key=lambda plan: -float(problem.uncertainty(problem.encode(plan))))
    picks = [*plans[:best], *others][:count]
    if any_meets(claimed) and not any_meets(picks):
        return []
    # Screening goes by error, which would favour the slowest where speed is the objective.
    screening = study.screening if searcher.screens and problem.maximises_accuracy else None
    if screening and searcher.incumbent is not None and min(len(plans), left) > 1:
        return [screening.best(plans)]
    return picks


def _best_first(problem: Problem, samples: Sequence[Sample]) -> list[Plan]:
    prediction = problem.predict(np.array([problem.encode(sample.plan) for sample in samples]))
    errors = [each.error for each in samples] if problem.maximises_accuracy else -prediction.objective
    return [samples[index].plan for index in np.lexsort((np.asarray(errors), prediction.shortfall))]
