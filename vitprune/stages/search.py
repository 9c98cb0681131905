"""Search: each searcher proposes plans on the predictor, and the proposals are really evaluated."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vitprune.agents.base import Proposals, SearchOptions
from vitprune.agents.fronts import speed_front
from vitprune.agents.map import learn_lattice
from vitprune.agents.policy import restored
from vitprune.agents.ppo import check_hyperparams
from vitprune.agents.refit import EVALUATIONS_PER_ROUND, Bench, later, measure_and_refit
from vitprune.agents.registry import SEARCHERS
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.problem import Policy, Problem
from vitprune.core.profile import Profile, Sample
from vitprune.core.progress import Deadline, Progress
from vitprune.core.result import FrontPoint, SearcherResult
from vitprune.core.target import Target
from vitprune.outputs.run_folder import read_policy
from vitprune.predictor.fit import build_problem
from vitprune.predictor.reach import greatest_speedup
from vitprune.predictor.settings import eased
from vitprune.stages import grid
from vitprune.stages.lab import Lab
from vitprune.stages.trials import AIM_MARGIN, TRIAL_MARGIN, Trials
from vitprune.stages.workers import measure_together

AIMS = 3
GRID_TIME_SHARE = 0.5
HIGHER_AIM_TIME_SHARE = 0.7

# From a target to plans that really were evaluated, best first. The last argument is from a lower aim.
Propose = Callable[[Target, Trials, Deadline, Proposals | None], Proposals]


@dataclass(frozen=True)
class Finding:
    """One searcher's best plan. `shortfall` is 0 if it should meet the target."""

    result: SearcherResult
    shortfall: float
    predicted_drop_points: float
    samples: tuple[Sample, ...] = ()
    policy: Policy | None = None
    front: tuple[FrontPoint, ...] = ()

    @property
    def divergence(self) -> float:
        """Measured after the quick repair; 0 without weights."""
        return next((each.divergence or 0.0 for each in self.samples if each.plan == self.result.plan), 0.0)


class Search:
    """Without a `lab` there are no weights, and every figure is a prediction."""

    def __init__(
        self, profile: Profile, target: Target, config: Config, lab: Lab | None, progress: Progress
    ) -> None:
        self._profile, self._target, self._config = profile, target, config
        self._lab, self._progress = lab, progress

    def run(self, deadline: Deadline) -> list[Finding]:
        """The grid, where there is one, picks the setting under which the others search for depth."""
        config, setting, grid_findings = self._config, Plan(), []
        if "depth" not in config.levers:
            return [self._measured(grid.NAME, self._propose_settings, deadline)]
        if config.varies_setting and self._target.speedup:
            finding = self._measured(grid.NAME, self._propose_settings, deadline.share(GRID_TIME_SHARE))
            setting = finding.result.plan.setting
            if finding.result.plan == setting and not finding.shortfall:
                setting = eased(self._profile.layout, setting)
            grid_findings = [finding]
        elif config.varies_setting:
            self._progress.note(
                "Tokens and resolution are tried only toward a --speedup, so depth is searched alone."
            )
        return self._search_depth(self._problem(setting), deadline) + grid_findings

    def _search_depth(self, problem: Problem, deadline: Deadline) -> list[Finding]:
        config, findings = self._config, []
        options = SearchOptions(1, config.seed, config.n_timesteps, config.n_trials, None, config.hyperparams)
        if self._lab:
            scores = partial(self._lab.site_scores, seed=config.seed, deadline=deadline)
            problem = replace(problem, learn_scores=scores)
        if config.search_space == "lattice":
            options = replace(options, lattice=learn_lattice(problem))
        # Fixed beforehand, so that one searcher's overrun starves no other. Finetuning pays for it.
        seconds = deadline.seconds_left / len(config.searchers)
        for name in config.searchers:
            # PPO's policy is stored, and is to serve other targets as well.
            own = replace(options, whole_front=name in (config.algo, "ppo"), deadline=Deadline.after(seconds))
            if name == "ppo" and config.trained_agent:
                own = replace(own, policy=read_policy(config.trained_agent), timesteps=0)
            if self._lab:
                findings.append(
                    self._measured(name, partial(self._propose, name, problem, own), own.deadline)
                )
            else:
                started = time.monotonic()
                proposals = SEARCHERS[name](problem, own, self._progress)
                findings.append(self._finding(name, proposals.plans[0], proposals, started))
        return findings

    def _propose(
        self,
        name: str,
        problem: Problem,
        options: SearchOptions,
        aim: Target,
        trials: Trials,
        deadline: Deadline,
        earlier: Proposals | None,
    ) -> Proposals:
        """A higher aim gets one more round."""

        def fit(samples: Sequence[Sample]) -> Problem:
            return replace(
                self._problem(problem.setting, samples), target=aim, learn_scores=problem.learn_scores
            )

        evaluations, options = self._config.evaluations, replace(options, deadline=deadline)
        if earlier:
            evaluations, options = min(evaluations, EVALUATIONS_PER_ROUND), later(options, earlier)
        bench = Bench(fit, trials.evaluate)
        if self._lab and self._lab.study:
            search, budget = f"{name}; {self._target}; {problem.setting}", len(trials.samples) + evaluations
            proposals = measure_together(
                SEARCHERS[name], search, bench, budget, options, self._lab, self._progress
            )
        else:
            proposals = measure_and_refit(
                SEARCHERS[name], bench, evaluations, options, self._progress, trials.samples
            )
        return replace(earlier or proposals, plans=proposals.plans)

    def _propose_settings(self, aim: Target, trials: Trials, deadline: Deadline, _: object) -> Proposals:
        settings = grid.Grid(self._profile, replace(self._problem(Plan()), target=aim), self._config.levers)
        return Proposals(tuple(settings.search(trials, deadline)))

    def _measured(self, name: str, propose: Propose, deadline: Deadline) -> Finding:
        """The best proposal that is really fast enough. When none is, the searcher aims higher."""
        assert self._lab is not None
        started, trials = time.monotonic(), Trials(name, self._lab, self._progress)
        wanted, greatest = self._target.speedup, greatest_speedup(self._profile, self._config.levers)
        aim, needed = wanted and wanted * AIM_MARGIN, (wanted or 0) * TRIAL_MARGIN
        seconds, proposals = deadline.seconds_left, None
        for _ in range(AIMS):
            aim = aim and max(min(aim, greatest), 1.0)
            proposals = propose(replace(self._target, speedup=aim), trials, deadline, proposals)
            plan, measured = trials.first_fast_enough(proposals.plans, needed)
            if not (wanted and aim) or measured >= needed or aim == greatest:
                break
            aim *= wanted * AIM_MARGIN / measured
            deadline = Deadline.after(HIGHER_AIM_TIME_SHARE * seconds)

        assert proposals is not None
        finding = self._finding(name, plan, proposals, started, trials.samples)
        return replace(
            finding,
            result=replace(finding.result, evaluations=len(trials.tried), measured_speedup=measured),
            shortfall=finding.shortfall + (1 / measured - 1 / needed if measured < needed else 0),
            samples=trials.samples,
        )

    def _finding(
        self, name: str, plan: Plan, proposals: Proposals, started: float, samples: Sequence[Sample] = ()
    ) -> Finding:
        """Its predictions are those of the predictor as refitted to the searcher's `samples`."""
        problem, mask = self._problem(plan.setting, samples), plan.mask(self._profile.layout.depth)
        shortfall = float(problem.shortfall(mask))
        if self._config.search_space == "lattice":
            problem = replace(problem, predictor=problem.count_predictor)
        outcome = problem.outcome(mask)
        accuracy, speedup = float(outcome.accuracy), float(1 / outcome.latency_share)
        result = SearcherResult(name, plan, accuracy, None, speedup, 0, time.monotonic() - started)
        front = tuple(_front(problem, proposals.front))
        return Finding(result, shortfall, float(outcome.drop_points), policy=proposals.policy, front=front)

    def _problem(self, setting: Plan, further: Sequence[Sample] = ()) -> Problem:
        if self._lab and setting != Plan():
            further = [self._lab.sample(setting, "search"), *further]
        return build_problem(self._profile.with_samples(further), self._target, setting)


def _front(problem: Problem, plans: Sequence[Plan]) -> Iterator[FrontPoint]:
    """The plans were chosen on an earlier predictor, so some may no longer belong."""
    masks = np.array([plan.mask(problem.costs.depth) for plan in plans], dtype=bool).reshape(
        -1, problem.sites
    )
    for mask in speed_front(problem, masks):
        outcome = problem.outcome(mask)
        yield FrontPoint(
            problem.setting.with_sites(mask), float(1 / outcome.latency_share), float(outcome.accuracy)
        )


def check_searchers(config: Config) -> None:
    for name in config.searchers:
        if name not in SEARCHERS:
            raise InputError(f"--algo and --compare take {', '.join(SEARCHERS)}, not {name}.")
    if config.hyperparams:
        check_hyperparams(config.hyperparams)
    if config.trained_agent:
        restored(read_policy(config.trained_agent), f"-i {config.trained_agent}")
