"""The search loop: a searcher proposes, the proposals are really evaluated, and the predictor is refitted."""

import math
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np

from vitprune.agents.base import Searcher
from vitprune.core.errors import VitpruneError
from vitprune.core.plan import Plan
from vitprune.core.profile import Sample
from vitprune.core.study import Study
from vitprune.predictor.problem import Problem

POLL_SECONDS = 1.0


def search_loop(
    searcher: Searcher,
    fit: Callable[[Collection[Sample]], Problem],
    study: Study,
    budget: int,
) -> list[Plan]:
    """Returns the study's plans, best first, once it has `budget` evaluations in all.

    `fit` gives the problem for the study's samples. The loop ends early once only plans that miss are left.
    Screening counts against the budget, by its image passes.
    """
    picks: list[Plan] = []
    has_searched = is_exhausted = False
    while True:
        status = study.status()
        spent = len(status.claimed) + math.ceil(round(study.screened_evaluations, 9))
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

    per_round, left = 1 if searcher.screens else problem.units.evaluations_per_round, max(left, 1)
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
