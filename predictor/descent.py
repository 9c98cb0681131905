"""Greedy descent: the change that adds the least error for what it saves comes next."""

from collections.abc import Iterator

import numpy as np

from vitprune.core.plan import Floats
from vitprune.predictor.problem import NEEDS_CUTS, Outcome, Problem
from vitprune.predictor.units import Rows


def descend(problem: Problem, row: Rows) -> Iterator[Rows]:
    """Yields a row and each later one, until the target needs no more cuts or no change saves anything.

    Where the target sets no limit that cuts help to meet, it is latency that is saved.
    """
    has_limit = not np.isnan(problem.limits[NEEDS_CUTS]).all()

    def lacking(outcome: Outcome) -> Floats:
        gaps = problem.gaps(outcome, problem.limits)[..., NEEDS_CUTS]
        return np.maximum(gaps, 0).sum(axis=-1) if has_limit else outcome.latency_share

    now = problem.outcome(row)
    while True:
        yield row
        after = problem.outcome(steps := problem.units.neighbours(row))
        saved = (lacking(now) - lacking(after)) * ~after.lacks_attention
        # Never ranked by a ratio below 0, which would favour the step that saves the least.
        gain = np.where(saved > 1e-12, saved, 0) / (
            np.maximum(after.squared_error - now.squared_error, 0) + 1e-12
        )
        if gain.max() <= 0:
            return
        row, now = steps[gain.argmax()], after.at(gain.argmax())


def polish(problem: Problem, row: Rows) -> Rows:
    """Returns the row after every single change that serves the target better."""
    while True:
        objective = problem.predict(steps := problem.units.neighbours(row)).objective
        if objective.max() <= problem.predict(row).objective + 1e-12:
            return row
        row = steps[objective.argmax()]
