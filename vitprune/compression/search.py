"""Search: each searcher's best plan that is measured to meet the target, and the choice among them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vitprune.agents import ppo
from vitprune.agents.base import EVAL_TAG, Searcher, SearchOptions
from vitprune.agents.greedy import Greedy
from vitprune.agents.loop import search_loop
from vitprune.compression.comparison import Choice, Finding, choose
from vitprune.compression.space import SearchSpace
from vitprune.core.plan import Plan
from vitprune.core.policy import Policy
from vitprune.core.profile import Profile, Sample, TimedPlan
from vitprune.core.progress import Progress
from vitprune.core.result import FrontPoint, SearcherResult
from vitprune.core.stopwatch import Stopwatch
from vitprune.core.study import Screening, Study
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.predictor.pareto import speed_front
from vitprune.predictor.problem import Problem
from vitprune.report import figures
from vitprune.run import Run
from vitprune.scale.study import SharedSearch
from vitprune.store.run_folder import write_policy

# The most aims that a searcher is given, and the most of its plans that are timed for each.
AIMS, PLANS_TIMED = 3, 3
# The search aims this far below a limit on the size. A step may fall this far short of its speed-up.
SIZE_MARGIN, STEP_MARGIN = 0.99, 0.9
# A plan that is this much faster than the target wastes accuracy, so the searcher aims lower.
OVER_TARGET = 1.085
# A smaller change of the aim gives the same plans, unless the costs have been refitted.
MIN_AIM_CHANGE = 0.02
LOGGED_FLAGS = ("env", "seed", "n_timesteps", "n_trials", "evaluations", "search_space")


@dataclass(frozen=True)
class Searched:
    """A finished search, as the journal keeps it."""

    findings: tuple[Finding, ...]


def search(
    space: SearchSpace,
    profile: Profile,
    target: Target,
    evaluator: Evaluator | None,
    run: Run,
    is_step: bool = False,
) -> Choice:
    """Returns the winning plan. Without an evaluator, every figure is a prediction.

    A plan that `is_step` toward the fastest model need only come near its speed-up, which saves builds.
    """

    def find() -> Searched:
        turns = Search(space, profile, target, evaluator, run, is_step)
        searched = Searched(tuple(turns.findings()))
        if turns.policy:
            write_policy(run.open_folder(), turns.policy)
        return searched

    with run.stage("search"):
        key = f"findings {target} under {profile.setting}"
        searched = find() if run.config.stop_after else run.journal.record_once(key, Searched, find)
        findings = searched.findings
        if front := findings[0].front:
            run.log.picture("search/front", figures.front(front, [each.result for each in findings]))
        return choose(findings, target, evaluator)


def _hyperparameters(name: str, space: SearchSpace) -> dict[str, object]:
    config = space.config
    values = {each: getattr(config, each) for each in LOGGED_FLAGS}
    values |= {"searcher": name, "target": config.target, "levers": ",".join(space.levers)}
    is_trained = name == "ppo" and not config.trained_agent
    return values | (ppo.default_hyperparams(space.has_sites) | config.hyperparams if is_trained else {})


class Search:
    """Runs each searcher in order, and measures whether its best plan meets the target.

    Attributes:
        policy: That of the last searcher that has one.
    """

    def __init__(
        self,
        space: SearchSpace,
        profile: Profile,
        target: Target,
        evaluator: Evaluator | None,
        run: Run,
        is_step: bool = False,
    ) -> None:
        self.policy: Policy | None = None
        self._space, self._profile, self._target = space, profile, target
        self._evaluator, self._run, self._is_step = evaluator, run, is_step
        self._least_error = math.inf
        self._on_proxy = bool(evaluator and evaluator.has_proxy and not space.device)
        self._times_deployed = self._on_proxy and not is_step
        self._trial_margin = STEP_MARGIN if is_step else space.rules.trial_margin

    def findings(self) -> list[Finding]:
        """Returns each searcher's best plan. Where no unit has a choice, only greedy search runs."""
        space = self._space
        if space.varies_setting and not self._target.speedup:
            self._run.log.note(
                "Tokens and resolution are tried only toward a --speedup, so they stay as they are."
            )
        units = self._problem(self._target).units
        has_choice = (units.effective != units.effective[:, :1]).any()
        searchers = space.searchers if has_choice else {"greedy": Greedy}
        return [self.find(name, kind) for name, kind in searchers.items()]

    def find(self, name: str, kind: type[Searcher]) -> Finding:
        """Returns one searcher's best plan. Its curves go to a TensorBoard folder of its own."""
        config, watch, log = self._run.config, Stopwatch(), self._run.log.of_searcher(name)
        log.hyperparameters(
            _hyperparameters(name, self._space), [EVAL_TAG, "search/best_predicted", "search/best_measured"]
        )
        effort = self._evaluator.budget.search_effort if self._evaluator else 1
        # PPO's policy is stored, and is to serve other targets as well.
        whole_front = self._space.has_sites and name in (config.algo, "ppo")
        options = SearchOptions(
            config.seed,
            math.ceil(effort * config.n_timesteps),
            math.ceil(effort * config.n_trials),
            config.hyperparams,
            policy=self._space.given_policy,
            whole_front=whole_front,
            initial_policy=self._space.initial_policy,
            draws_curve=not self._is_step,
        )
        searcher = kind(name, options, log)
        if self._evaluator:
            finding = self._measured(searcher, self._study(name, self._evaluator, log))
        else:
            finding = self._finding(
                name, searcher.propose(self._problem(self._target))[0], (), None, watch.seconds
            )
        self.policy = searcher.policy or self.policy
        return replace(finding, front=self._front(searcher, finding.samples))

    def _study(self, name: str, evaluator: Evaluator, log: Progress) -> Study:
        def evaluate(plan: Plan) -> Sample:
            sample = evaluator.sample(plan)
            if sample.error < self._least_error:
                self._least_error = sample.error
                self._run.best_plan = self._space.deployed(plan, self._profile)
            return sample

        space, study = self._space, Study(name, evaluate, log)
        if self._run.study:
            key = f"{name}; {self._target}; {space.deployed(self._profile.setting, self._profile)}"
            key += "" if space.has_sites else f"; {space.config.env} with {','.join(space.levers)}"
            study = SharedSearch(
                name, evaluate, log, self._run.study, key, len(evaluator.workload.pruner.blocks)
            )
        # Only plans without widths rank well enough before their repair.
        study.screening = Screening(evaluator.screen, evaluator.image_passes) if space.has_sites else None
        return study

    def _measured(self, searcher: Searcher, study: Study) -> Finding:
        """Returns the best proposal that really meets the target.

        The last round of `--evaluations` follows a timing, which corrects the aim. So all searchers get as
        many evaluations, and only one whose plan is then still off the target gets a further round.
        """
        space, target, evaluator, watch = self._space, self._target, self._evaluator, Stopwatch()
        assert evaluator
        problem, evaluations = self._problem(target), space.config.evaluations
        greatest, per_round = problem.greatest_speedup, problem.units.evaluations_per_round
        budget = evaluations - per_round if evaluations > per_round else evaluations
        trials: dict[Plan, TimedPlan] = {}
        speed, size = space.rules.aim_margin, SIZE_MARGIN
        for _ in range(AIMS):
            speedup = target.speedup and max(min(target.speedup * speed, greatest), 1.0)
            aim = replace(
                target, speedup=speedup, max_size_mb=target.max_size_mb and target.max_size_mb * size
            )
            plans, known = search_loop(searcher, partial(self._problem, aim), study, budget), len(trials)
            timed = 1 if self._times_deployed else None if space.rules.times_every_plan else PLANS_TIMED
            for plan in plans[:timed]:
                trials[plan] = self._trial(plan, evaluator)
                if not (self._miss(trials[plan]) or space.rules.times_every_plan):
                    break
            plan = min(trials, key=lambda each: (self._miss(trials[each]), trials[each].speedup))
            nearest, last = trials[plan], (speed, size)
            speed = self._corrected_margin(plan, nearest, study) or speed
            size *= min(
                (target.max_size_mb or math.inf) * BYTES_PER_MB * SIZE_MARGIN / (nearest.size_bytes or 1), 1
            )
            if budget < evaluations:
                budget = evaluations
                continue
            budget += min(evaluations, per_round)
            if not self._miss(nearest):
                has_changed = space.rules.times_every_plan or speed < (1 - MIN_AIM_CHANGE) * last[0]
                if self._is_step or not (self._overshoots(nearest) and has_changed and len(trials) > known):
                    break
                size = last[1]
            elif (speed, size) == last or (speedup == greatest and size == last[1]):
                break
        least_miss = min(map(self._miss, trials.values()))
        plans = [plan for plan in trials if self._miss(trials[plan]) == least_miss]
        for plan in set(plans) - set(study.samples):
            study.record(study.evaluate(plan))
        samples = tuple(study.samples.values())
        findings = {
            plan: self._finding(study.name, plan, samples, trials[plan], watch.seconds) for plan in plans
        }
        return findings[
            min(plans, key=lambda p: (findings[p].shortfall, -findings[p].priority, study.samples[p].error))
        ]

    def _overshoots(self, trial: TimedPlan) -> bool:
        wanted = self._target.speedup
        return bool(wanted and trial.speedup > OVER_TARGET * wanted)

    def _corrected_margin(self, plan: Plan, trial: TimedPlan, study: Study) -> float | None:
        """The margin, times the error that the refitted costs still make on a plan that is off the aim."""
        wanted, space = self._target.speedup, self._space
        if not wanted:
            return None
        if trial.speedup >= self._trial_margin * wanted and not self._overshoots(trial):
            return None
        problem = self._problem(self._target, study.samples.values())
        return space.rules.aim_margin * float(problem.predict(problem.encode(plan)).speedup) / trial.speedup

    def _trial(self, plan: Plan, evaluator: Evaluator) -> TimedPlan:
        """Measures a plan. Where the search runs on a proxy, the deployed runtime has the last word."""
        deployed = self._space.deployed(plan, self._profile)
        trial = self._space.measure(deployed, evaluator)
        if not self._times_deployed:
            return trial
        return replace(
            trial, speedup=evaluator.deployed_speedup(deployed).measured * self._space.aim.proxy_ratio
        )

    def _miss(self, trial: TimedPlan) -> float:
        """The measured shortfall in speed and size, as a share of the dense model's or of the limit."""
        target, gaps = self._target, [0.0]
        if target.speedup:
            gaps.append(1 / trial.speedup - 1 / (self._trial_margin * target.speedup))
        if target.max_size_mb and trial.size_bytes:
            gaps.append(trial.size_bytes / (target.max_size_mb * BYTES_PER_MB) - 1)
        if target.fewer_params and trial.params:
            gaps.append(trial.params / self._profile.params - (1 - target.fewer_params / 100))
        return sum(max(gap, 0) for gap in gaps)

    def _finding(
        self, name: str, plan: Plan, samples: Collection[Sample], trial: TimedPlan | None, seconds: float
    ) -> Finding:
        """The figures that it shows are those of a predictor that has not seen the plan."""
        target = self._target
        # The limits that were measured need no prediction.
        predicted = replace(target, speedup=None, max_size_mb=None, fewer_params=None) if trial else target
        problem = self._problem(predicted, samples)
        unseen = (
            self._problem(target, [each for each in samples if each.plan != plan]) if samples else problem
        )
        fitted, shown = (each.predict(each.encode(plan)) for each in (problem, unseen))
        ratio = self._space.aim.proxy_ratio
        is_timed = self._times_deployed if self._on_proxy else not self._space.device
        measured = trial.speedup / ratio if trial and is_timed else None
        deployed, accuracy = self._space.deployed(plan, self._profile), float(shown.accuracy)
        drop = self._profile.accuracy - accuracy
        speedup = float(shown.speedup) / ratio
        return Finding(
            SearcherResult(name, deployed, accuracy, None, speedup, len(samples), seconds, measured, drop),
            shortfall=float(fitted.shortfall) + (self._miss(trial) if trial else 0),
            priority=0.0 if unseen.maximises_accuracy else float(fitted.value),
            predicted_drop_points=drop,
            samples=tuple(samples),
            error_points=float(unseen.error_points(unseen.encode(plan))),
        )

    def _front(self, searcher: Searcher, samples: Collection[Sample]) -> tuple[FrontPoint, ...]:
        """The front's plans were chosen on an earlier predictor, so some may no longer belong."""
        if not searcher.front:
            return ()
        problem = self._problem(self._target, samples)
        masks = speed_front(problem, np.array(list(map(problem.encode, searcher.front))))
        plans = (self._space.deployed(problem.decode(mask), self._profile) for mask in masks)
        prediction = problem.predict(masks)
        speedups = prediction.speedup / self._space.aim.proxy_ratio
        return tuple(map(FrontPoint, plans, speedups.tolist(), prediction.accuracy.tolist()))

    def _problem(self, target: Target, samples: Collection[Sample] = ()) -> Problem:
        return self._space.problem(self._profile, target, samples, self._evaluator)
