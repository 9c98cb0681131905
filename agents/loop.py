"""The search loop: a searcher proposes, the proposals are really evaluated, and the predictor is refitted."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.core.errors import VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.progress import NO_DEADLINE, SILENT, Deadline, Progress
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


class Study:
    """The real evaluations of one searcher, in this process alone."""

    def __init__(self, name: str, evaluate: Callable[[Plan], Sample], progress: Progress = SILENT) -> None:
        self.name, self.evaluate, self.progress = name, evaluate, progress
        self.samples: dict[Plan, Sample] = {}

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
    deadline: Deadline = NO_DEADLINE,
) -> list[Plan]:
    """The study's plans, best first, after `evaluations` more. `fit` gives the problem for its samples.

    One plan is evaluated however late it is. The loop ends early once only plans that miss are left.
    """
    known, picks = len(study.samples), list[Plan]()
    budget, has_searched, is_exhausted = known + evaluations, False, False
    while True:
        status = study.status()
        left = 0 if is_exhausted else budget - len(status.claimed)
        picks = [plan for plan in picks if plan not in status.claimed]
        if has_searched and len(study.samples) > known and deadline.passed:
            break
        if not has_searched or (left > 0 and not (picks or status.abandoned)):
            picks = _round(searcher, fit(study.samples.values()), status.claimed, max(left, 1), deadline)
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
    searcher: Searcher, problem: Problem, claimed: Collection[Plan], left: int, deadline: Deadline
) -> list[Plan]:
    """The plans to evaluate: the best proposals and then, where there is room, the most uncertain one."""

    def any_meets(plans: Collection[Plan]) -> bool:
        return any(problem.predict(problem.encode(plan)).shortfall == 0 for plan in plans)

    rounds_left = math.ceil(left / problem.evaluations_per_round)
    count = min(left, problem.evaluations_per_round)
    plans, best = searcher.propose(problem, claimed, deadline.share(1 / (1 + rounds_left))), max(count - 1, 1)
    others = sorted(plans[best:], key=lambda plan: -float(problem.uncertainty(problem.encode(plan))))
    picks = [*plans[:best], *others][:count]
    return [] if any_meets(claimed) and not any_meets(picks) else picks


def _best_first(problem: Problem, samples: Sequence[Sample]) -> list[Plan]:
    prediction = problem.predict(np.array([problem.encode(sample.plan) for sample in samples]))
    errors = [each.error for each in samples] if problem.maximises_accuracy else -prediction.objective
    return [samples[index].plan for index in np.lexsort((np.asarray(errors), prediction.shortfall))]
