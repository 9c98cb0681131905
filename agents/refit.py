"""Measure and refit: proposals are really evaluated, and the searcher tries again on what they show."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vitprune.agents.base import Proposals, Searcher, SearchOptions
from vitprune.core.plan import Plan
from vitprune.core.problem import Problem
from vitprune.core.profile import Sample
from vitprune.core.progress import Progress

# A round evaluates the best proposals, and then the one that the predictor is least sure of.
EVALUATIONS_PER_ROUND = 3
PROPOSALS_PER_ROUND = 12
# An agent that goes on from its policy gets this much less of the steps. The others start afresh.
LATER_STEPS_DIVISOR = 3


@dataclass(frozen=True)
class Bench:
    """All that the loop needs of weights. `fit` gives the problem once these further samples are known."""

    fit: Callable[[Sequence[Sample]], Problem]
    evaluate: Callable[[Plan], Sample]


def measure_and_refit(
    searcher: Searcher,
    bench: Bench,
    evaluations: int,
    options: SearchOptions,
    progress: Progress,
    known: Sequence[Sample] = (),
) -> Proposals:
    """The evaluated plans, best first, with the first round's policy and front.

    No plan is evaluated twice, nor one that is `known`. The first is evaluated however late it is.
    The loop ends early once only plans that miss the target are left.
    """
    samples, first, most = list(known), None, len(known) + evaluations
    deadline = options.deadline
    while len(samples) < most and not (first and deadline.passed):
        evaluated, left = tuple(sample.plan for sample in samples), most - len(samples)
        proposals, picks = propose_round(
            searcher, bench.fit(samples), evaluated, left, options, first, progress
        )
        first = first or proposals
        if not picks:
            break
        for plan in progress.track("Evaluating proposals", picks):
            if len(samples) == len(known) or not deadline.passed:
                samples.append(bench.evaluate(plan))
    assert first is not None
    return replace(first, plans=best_first(bench.fit(samples), samples))


def propose_round(
    searcher: Searcher,
    problem: Problem,
    evaluated: tuple[Plan, ...],
    evaluations_left: int,
    options: SearchOptions,
    first: Proposals | None,
    progress: Progress,
) -> tuple[Proposals, list[Plan]]:
    """The searcher's proposals, and those to evaluate: none, if all that are left miss the target."""
    rounds_left = math.ceil(evaluations_left / EVALUATIONS_PER_ROUND)
    this_round = replace(
        options if first is None else later(options, first),
        proposals=PROPOSALS_PER_ROUND,
        evaluated=evaluated,
        seed=options.seed + len(evaluated),
        deadline=options.deadline.share(1 / (1 + rounds_left)),
    )
    proposals = searcher(problem, this_round, progress)
    picks = _picks(problem, proposals.plans, min(EVALUATIONS_PER_ROUND, evaluations_left))
    return proposals, [] if _any_meets(problem, evaluated) and not _any_meets(problem, picks) else picks


def later(options: SearchOptions, earlier: Proposals) -> SearchOptions:
    """The options for searching on from an earlier result."""
    timesteps = math.ceil(options.timesteps / LATER_STEPS_DIVISOR) if earlier.policy else options.timesteps
    return replace(
        options, timesteps=timesteps, policy=earlier.policy, lattice=earlier.lattice, whole_front=False
    )


def _picks(problem: Problem, plans: Sequence[Plan], count: int) -> list[Plan]:
    best = max(count - 1, 1)
    depth = problem.costs.depth
    others = sorted(plans[best:], key=lambda plan: -float(problem.predictor.uncertainty(plan.mask(depth))))
    return [*plans[:best], *others][:count]


def _any_meets(problem: Problem, plans: Sequence[Plan]) -> bool:
    return any(problem.shortfall(plan.mask(problem.costs.depth)) == 0 for plan in plans)


def best_first(problem: Problem, samples: Sequence[Sample]) -> tuple[Plan, ...]:
    """Of those that meet the target, the most faithful; or the fastest, where that is the aim."""
    masks = np.array([sample.plan.mask(problem.costs.depth) for sample in samples])
    errors = -problem.objective(masks) if problem.target.wants_fastest else [each.error for each in samples]
    return tuple(samples[index].plan for index in np.lexsort((np.asarray(errors), problem.shortfall(masks))))
