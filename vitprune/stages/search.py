"""Search: each searcher proposes plans on the predictor, and the proposals are really evaluated."""

import time
from collections.abc import Callable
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
from vitprune.predictor.fit import build_problem, greatest_speedup
from vitprune.predictor.settings import eased
from vitprune.stages import grid
from vitprune.stages.lab import Lab
from vitprune.stages.trials import AIM_MARGIN, TRIAL_MARGIN, Trials

AIMS = 3
GRID_TIME_SHARE = 0.5
HIGHER_AIM_TIME_SHARE = 0.7

# From a target to plans that really were evaluated, best first.
Propose = Callable[[Target, Trials, Deadline], Proposals]


@dataclass(frozen=True)
class Finding:
    """One searcher's best plan. `shortfall` is 0 if it should meet the target."""

    result: SearcherResult
    shortfall: float
    predicted_drop_points: float
    samples: tuple[Sample, ...] = ()
    policy: Policy | None = None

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
        self._problems: dict[Plan, Problem] = {}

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
        options = SearchOptions(config.evaluations, config.seed, config.n_timesteps, config.n_trials)
        options = replace(options, hyperparams=config.hyperparams)
        if self._lab:
            scores = partial(self._lab.site_scores, seed=config.seed, deadline=deadline)
            problem = replace(problem, learn_scores=cache(scores))
        if config.search_space == "lattice":
            options = replace(options, lattice=learn_lattice(problem))
        # Fixed beforehand, so that one searcher's overrun starves no other. Finetuning pays for it.
        seconds = deadline.seconds_left / len(config.searchers)
        for name in config.searchers:
            share = Deadline.after(seconds)
            if self._lab:
                findings.append(self._measured(name, partial(self._propose, name, problem, options), share))
            else:
                started = time.monotonic()
                proposals = SEARCHERS[name](problem, replace(options, deadline=share), self._progress)
                findings.append(self._finding(name, proposals.plans[0], proposals.policy, started))
        return findings

    def _propose(
        self,
        name: str,
        problem: Problem,
        options: SearchOptions,
        aim: Target,
        trials: Trials,
        deadline: Deadline,
    ) -> Proposals:
        options = replace(options, deadline=deadline.share(0.5))
        proposals = SEARCHERS[name](replace(problem, target=aim), options, self._progress)
        ranked = trials.rank(proposals.plans, deadline)
        return proposals if aim.wants_fastest else replace(proposals, plans=tuple(ranked))

    def _propose_settings(self, aim: Target, trials: Trials, deadline: Deadline) -> Proposals:
        settings = grid.Grid(self._profile, replace(self._problem(Plan()), target=aim), self._config.levers)
        return Proposals(tuple(settings.search(trials, deadline)))

    def _measured(self, name: str, propose: Propose, deadline: Deadline) -> Finding:
        """The best proposal that is really fast enough. When none is, the searcher aims higher."""
        assert self._lab is not None
        started, trials = time.monotonic(), Trials(name, self._lab, self._progress)
        wanted, greatest = self._target.speedup, greatest_speedup(self._profile, self._config.levers)
        aim, needed = wanted and wanted * AIM_MARGIN, (wanted or 0) * TRIAL_MARGIN
        seconds = deadline.seconds_left
        for _ in range(AIMS):
            aim = aim and max(min(aim, greatest), 1.0)
            proposals = propose(replace(self._target, speedup=aim), trials, deadline)
            plan, measured = trials.first_fast_enough(proposals.plans, needed)
            if not (wanted and aim) or measured >= needed or aim == greatest:
                break
            aim *= wanted * AIM_MARGIN / measured
            deadline = Deadline.after(HIGHER_AIM_TIME_SHARE * seconds)

        finding = self._finding(name, plan, proposals.policy, started)
        return replace(
            finding,
            result=replace(finding.result, evaluations=len(trials.scores), measured_speedup=measured),
            shortfall=finding.shortfall + (1 / measured - 1 / needed if measured < needed else 0),
            samples=trials.samples,
        )

    def _finding(self, name: str, plan: Plan, policy: Policy | None, started: float) -> Finding:
        problem, mask = self._problem(plan.setting), plan.mask(self._profile.layout.depth)
        shortfall = float(problem.shortfall(mask))
        if self._config.search_space == "lattice":
            problem = replace(problem, predictor=problem.count_predictor)
        outcome = problem.outcome(mask)
        accuracy, speedup = float(outcome.accuracy), float(1 / outcome.latency_share)
        result = SearcherResult(name, plan, accuracy, None, speedup, 0, time.monotonic() - started)
        return Finding(result, shortfall, float(outcome.drop_points), policy=policy)

    def _problem(self, setting: Plan) -> Problem:
        if setting not in self._problems:
            profile = self._profile
            if self._lab and setting != Plan():
                profile = replace(profile, samples=(*profile.samples, self._lab.sample(setting, "search")))
            self._problems[setting] = build_problem(profile, self._target, setting)
        return self._problems[setting]


def check_searchers(config: Config) -> None:
    for name in config.searchers:
        if name not in SEARCHERS:
            raise InputError(f"--algo and --compare take {', '.join(SEARCHERS)}, not {name}.")
    if config.hyperparams:
        check_hyperparams(config.hyperparams)
