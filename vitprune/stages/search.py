"""Search: each searcher proposes plans on the predictor, and the proposals are really evaluated."""

import time
from dataclasses import dataclass, replace
from functools import cache, partial

from vitprune.agents.base import Proposals, SearchOptions
from vitprune.agents.map import learn_lattice
from vitprune.agents.ppo import check_hyperparams
from vitprune.agents.registry import SEARCHERS
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.problem import Policy, Problem
from vitprune.core.profile import Profile, Sample
from vitprune.core.progress import Deadline, Progress
from vitprune.core.result import SearcherResult
from vitprune.core.target import Target
from vitprune.predictor.fit import build_problem
from vitprune.stages.lab import Lab

# The verdict needs the low end of a fresh timing to reach the target, so the search aims above it,
# and a plan must clear it by a little in a trial timing.
AIM_MARGIN = 1.025
TRIAL_MARGIN = 1.015
PLANS_TIMED = 3
AIMS = 3


@dataclass(frozen=True)
class Finding:
    """One searcher's best plan. `shortfall` is 0 if it should meet the target."""

    result: SearcherResult
    shortfall: float
    samples: tuple[Sample, ...] = ()
    policy: Policy | None = None


class Search:
    """Without a `lab` there are no weights, and every figure is a prediction."""

    def __init__(
        self, profile: Profile, target: Target, config: Config, lab: Lab | None, progress: Progress
    ) -> None:
        self._profile, self._config, self._lab, self._progress = profile, config, lab, progress
        self.problem = build_problem(profile, target)

    def run(self, deadline: Deadline) -> list[Finding]:
        config, problem = self._config, self.problem
        options = SearchOptions(config.evaluations, config.seed, config.n_timesteps, config.n_trials)
        options = replace(options, hyperparams=config.hyperparams)
        if self._lab:
            scores = partial(self._lab.site_scores, seed=config.seed, deadline=deadline)
            problem = replace(problem, learn_scores=cache(scores))
        if config.search_space == "lattice":
            options = replace(options, lattice=learn_lattice(problem))
        findings = []
        for place, name in enumerate(config.searchers):
            share = deadline.share(1 / (len(config.searchers) - place))
            findings.append(self._run_one(name, problem, options, share))
        return findings

    def _run_one(self, name: str, problem: Problem, options: SearchOptions, deadline: Deadline) -> Finding:
        started = time.monotonic()
        samples: dict[Plan, Sample] = {}
        wanted, margin = problem.target.speedup, AIM_MARGIN if self._lab else 1.0
        for _ in range(AIMS):
            aim = wanted and max(min(wanted * margin, problem.costs.greatest_speedup), 1.0)
            aimed = replace(problem, target=replace(problem.target, speedup=aim))
            proposals = SEARCHERS[name](aimed, replace(options, deadline=deadline.share(0.5)), self._progress)
            plan, measured = self._pick(name, proposals, samples, deadline)
            if (
                not (wanted and measured)
                or measured >= wanted * TRIAL_MARGIN
                or aim == problem.costs.greatest_speedup
            ):
                break
            margin *= wanted * AIM_MARGIN / measured

        mask = plan.mask(problem.costs.depth)
        predictor = problem.count_predictor if options.lattice else problem.predictor
        result = SearcherResult(
            name=name,
            plan=plan,
            predicted_accuracy=float(predictor.accuracy(mask)),
            selection_accuracy=None,
            speedup=float(problem.costs.speedup(mask)),
            evaluations=len(samples),
            seconds=time.monotonic() - started,
            measured_speedup=measured,
        )
        too_slow = max(1 / measured - 1 / (wanted * TRIAL_MARGIN), 0.0) if wanted and measured else 0.0
        return Finding(
            result, float(problem.shortfall(mask)) + too_slow, tuple(samples.values()), proposals.policy
        )

    def _pick(
        self, name: str, proposals: Proposals, samples: dict[Plan, Sample], deadline: Deadline
    ) -> tuple[Plan, float | None]:
        """The most faithful proposal that is really fast enough, with its measured speed-up."""
        if self._lab is None:
            return proposals.plans[0], None
        evaluated: list[Plan] = []
        for plan in self._progress.track(f"Evaluating {name}'s plans", proposals.plans):
            if not evaluated or not deadline.passed:
                samples[plan] = self._lab.sample(plan, "search")
                evaluated.append(plan)
                best = max(sample.accuracy for sample in samples.values())
                self._progress.scalar(f"search/{name}_best_measured", best, len(samples))
        if not self.problem.target.wants_fastest:
            evaluated.sort(key=lambda plan: samples[plan].divergence or 0.0)
        speedups = {}
        for plan in evaluated[:PLANS_TIMED]:
            speedups[plan] = self._lab.stopwatch.speedup(plan).measured
            if speedups[plan] >= (self.problem.target.speedup or 0) * TRIAL_MARGIN:
                return plan, speedups[plan]
        return max(speedups.items(), key=lambda timed: timed[1])


def check_searchers(config: Config) -> None:
    for name in config.searchers:
        if name not in SEARCHERS:
            raise InputError(f"--algo and --compare take {', '.join(SEARCHERS)}, not {name}.")
    if config.hyperparams:
        check_hyperparams(config.hyperparams)
