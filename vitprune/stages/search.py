"""Search: each searcher's best plan that is measured to meet the target, and the choice among them."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from vitprune.agents import evaluation, ppo
from vitprune.agents.base import Searcher, SearchOptions
from vitprune.agents.loop import Study, search_loop
from vitprune.agents.pareto import speed_front
from vitprune.agents.registry import SEARCHERS
from vitprune.comparison import Choice, Finding, choose
from vitprune.core.joint import Trial
from vitprune.core.plan import Plan
from vitprune.core.policy import Policy
from vitprune.core.profile import Sample
from vitprune.core.result import FrontPoint, SearcherResult
from vitprune.core.target import BYTES_PER_MB, Target
from vitprune.evaluator.evaluator import Evaluator
from vitprune.outputs import figures
from vitprune.outputs.run_folder import write_policy
from vitprune.pacer import Stopwatch
from vitprune.predictor.sites.problem import SiteProblem
from vitprune.run import Run
from vitprune.scale.study import SharedSearch
from vitprune.spaces.base import SearchSpace

# The most aims that a searcher is given, and the most of its plans that are timed for each.
AIMS, PLANS_TIMED = 3, 3
# The search aims this far below a limit on the size. A step may fall this far short of its speed-up.
SIZE_MARGIN, STEP_MARGIN = 0.99, 0.9
# A plan that is this much faster than the target wastes accuracy, so the searcher aims lower.
OVER_TARGET = 1.085
# A smaller change of the aim gives the same plans, unless the costs have been refitted.
MIN_AIM_CHANGE = 0.02
LOGGED_FLAGS = ("env", "algo", "seed", "n_timesteps", "n_trials", "evaluations", "search_space")

# From an aim to plans, best first.
Propose = Callable[[Target], list[Plan]]


@dataclass(frozen=True)
class Searched:
    """A finished search, as the journal keeps it."""

    findings: tuple[Finding, ...]


def search(
    space: SearchSpace,
    profile: Any,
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
        _log_hyperparameters(space, run)
        key = f"findings {target} under {space.setting(profile)}"
        searched = find() if run.config.stop_after else run.journal.record_once(key, Searched, find)
        findings = searched.findings
        space.record_samples(profile, [sample for each in findings for sample in each.samples], run)
        if front := findings[0].front:
            run.log.picture("search/front", figures.front(front, [each.result for each in findings]))
        return choose(findings, target, evaluator)


def _log_hyperparameters(space: SearchSpace, run: Run) -> None:
    config = run.config
    values = {name: getattr(config, name) for name in LOGGED_FLAGS}
    values |= {"target": config.target, "levers": ",".join(space.levers)}
    metrics = [f"search/{name}_best_{kind}" for name in space.searchers for kind in ("predicted", "measured")]
    if "ppo" in space.searchers and not config.trained_agent:
        values |= ppo.default_hyperparams(space.problem_type) | config.hyperparams
        metrics.append(evaluation.TAGS["ppo"])
        run.log.chart("Evaluation", "Predicted return at the run's target", list(evaluation.TAGS.values()))
    run.log.hyperparameters(values, metrics)


class Search:
    """Runs each searcher in order, and measures whether its best plan meets the target.

    Attributes:
        policy: That of the last searcher that has one.
    """

    def __init__(
        self,
        space: SearchSpace,
        profile: Any,
        target: Target,
        evaluator: Evaluator | None,
        run: Run,
        is_step: bool = False,
    ) -> None:
        self.policy: Policy | None = None
        self._space, self._profile, self._target = space, profile, target
        self._evaluator, self._run, self._is_step = evaluator, run, is_step
        self._least_error = math.inf
        self._on_proxy = bool(evaluator and evaluator.has_proxy and not space.table)
        self._times_deployed = self._on_proxy and not is_step
        self._trial_margin = STEP_MARGIN if is_step else space.trial_margin

    def findings(self) -> list[Finding]:
        """Returns each searcher's best plan. A grid first picks the setting under which the others search."""
        space, setting, last = self._space, self._space.setting(self._profile), []
        if grid := self._evaluator and space.grid(self._profile, self._target, self._evaluator):
            last = [self._measured(grid.study, grid.search)]
            setting = grid.setting_for_depth(last[0].result.plan, not last[0].shortfall)
        elif space.varies_setting and not self._target.speedup:
            self._run.log.note(
                "Tokens and resolution are tried only toward a --speedup, so they stay as they are."
            )
        return [self.find(name, setting) for name in space.searchers] + last

    def find(self, name: str, setting: Plan) -> Finding:
        """Returns one searcher's best plan under this setting."""
        config, watch = self._run.config, Stopwatch()
        effort = self._evaluator.budget.search_effort if self._evaluator else 1
        # PPO's policy is stored, and is to serve other targets as well.
        whole_front = self._space.problem_type is SiteProblem and name in (config.algo, "ppo")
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
        searcher = SEARCHERS[name](name, options, self._run.log)
        if self._evaluator:
            study = self._study(name, setting, self._evaluator)
            study.screening = self._space.screening(self._evaluator)
            finding = self._measured(study, partial(self._propose, searcher, study, setting))
        else:
            plan = searcher.propose(self._problem(self._target, setting, ()))[0]
            finding = self._finding(name, plan, (), None, watch.seconds)
        self.policy = searcher.policy or self.policy
        return replace(finding, front=self._front(searcher, setting, finding.samples))

    def _study(self, name: str, setting: Plan, evaluator: Evaluator) -> Study:
        def evaluate(plan: Plan) -> Sample:
            sample = self._space.evaluate(plan, evaluator)
            if sample.error < self._least_error:
                self._least_error = sample.error
                self._run.best_plan = self._space.deployed(plan, self._profile)
            return sample

        if not self._run.study:
            return Study(name, evaluate, self._run.log)
        key = f"{name}; {self._target}; {self._space.deployed(setting, self._profile)}"
        key += (
            f"; {self._run.config.env} with {','.join(self._space.levers)}"
            if self._space.takes_any_model
            else ""
        )
        return SharedSearch(
            name, evaluate, self._run.log, self._run.study, key, len(evaluator.workload.pruner.blocks)
        )

    def _propose(self, searcher: Searcher, study: Study, setting: Plan, aim: Target) -> list[Plan]:
        """A new aim gets one more round."""
        evaluations = self._run.config.evaluations
        if searcher.rounds:
            evaluations = min(evaluations, self._space.problem_type.evaluations_per_round)
        return search_loop(searcher, partial(self._problem, aim, setting), study, evaluations)

    def _measured(self, study: Study, propose: Propose) -> Finding:
        """The best proposal that really meets the target. When none is near it, the searcher aims again."""
        space, target, evaluator = self._space, self._target, self._evaluator
        assert evaluator
        watch = Stopwatch()
        greatest = space.greatest_speedup(self._profile)
        trials: dict[Plan, Trial] = {}
        speed, size = space.aim_margin, SIZE_MARGIN
        for _ in range(AIMS):
            speedup = target.speedup and max(min(target.speedup * speed, greatest), 1.0)
            aim = replace(
                target, speedup=speedup, max_size_mb=target.max_size_mb and target.max_size_mb * size
            )
            plans, known = propose(aim), len(trials)
            timed = 1 if self._times_deployed else None if space.times_every_plan else PLANS_TIMED
            for plan in plans[:timed]:
                trials[plan] = self._trial(plan, evaluator)
                if not (self._miss(trials[plan]) or space.times_every_plan):
                    break
            plan = min(trials, key=lambda each: (self._miss(trials[each]), trials[each].speedup))
            nearest, last = trials[plan], (speed, size)
            speed = self._corrected_margin(plan, nearest, study) or speed
            size *= min(
                (target.max_size_mb or math.inf) * BYTES_PER_MB * SIZE_MARGIN / (nearest.size_bytes or 1), 1
            )
            if not self._miss(nearest):
                has_changed = space.times_every_plan or speed < (1 - MIN_AIM_CHANGE) * last[0]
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

    def _overshoots(self, trial: Trial) -> bool:
        wanted = self._target.speedup
        return bool(wanted and trial.speedup and trial.speedup > OVER_TARGET * wanted)

    def _corrected_margin(self, plan: Plan, trial: Trial, study: Study) -> float | None:
        """The margin, times the error that the refitted costs still make on a plan that is off the aim."""
        wanted, space = self._target.speedup, self._space
        if not (wanted and trial.speedup):
            return None
        if trial.speedup >= self._trial_margin * wanted and not self._overshoots(trial):
            return None
        problem = self._problem(self._target, plan.setting, study.samples.values())
        return space.aim_margin * float(problem.predict(problem.encode(plan)).speedup) / trial.speedup

    def _trial(self, plan: Plan, evaluator: Evaluator) -> Trial:
        """Measures a plan. Where the search runs on a proxy, the deployed runtime has the last word."""
        deployed = self._space.deployed(plan, self._profile)
        trial = self._space.measure(deployed, evaluator)
        if not self._times_deployed:
            return trial
        return replace(
            trial, speedup=evaluator.deployed_speedup(deployed).measured * self._space.aim.proxy_ratio
        )

    def _miss(self, trial: Trial) -> float:
        """The measured shortfall in speed and size, as a share of the dense model's or of the limit."""
        target, gaps = self._target, [0.0]
        if target.speedup and trial.speedup:
            gaps.append(1 / trial.speedup - 1 / (self._trial_margin * target.speedup))
        if target.max_size_mb and trial.size_bytes:
            gaps.append(trial.size_bytes / (target.max_size_mb * BYTES_PER_MB) - 1)
        if target.fewer_params and trial.params:
            gaps.append(trial.params / self._profile.params - (1 - target.fewer_params / 100))
        return sum(max(gap, 0) for gap in gaps)

    def _finding(
        self, name: str, plan: Plan, samples: Collection[Sample], trial: Trial | None, seconds: float
    ) -> Finding:
        """The figures that it shows are those of a predictor that has not seen the plan."""
        target = self._target
        # The limits that were measured need no prediction.
        predicted = replace(target, speedup=None, max_size_mb=None, fewer_params=None) if trial else target
        problem = self._problem(predicted, plan.setting, samples)
        unseen = (
            self._problem(target, plan.setting, [each for each in samples if each.plan != plan])
            if samples
            else problem
        )
        fitted, shown = (each.predict(each.encode(plan)) for each in (problem, unseen))
        ratio = self._space.aim.proxy_ratio
        is_timed = self._times_deployed if self._on_proxy else not self._space.table
        measured = trial.speedup / ratio if trial and trial.speedup and is_timed else None
        deployed, accuracy = self._space.deployed(plan, self._profile), float(shown.accuracy)
        drop = unseen.dense_accuracy - accuracy
        return Finding(
            SearcherResult(
                name,
                deployed,
                accuracy,
                None,
                float(shown.speedup) / ratio,
                len(samples),
                seconds,
                measured,
                drop,
            ),
            shortfall=float(fitted.shortfall) + (self._miss(trial) if trial else 0),
            priority=0.0 if unseen.maximises_accuracy else float(fitted.value),
            predicted_drop_points=drop,
            samples=tuple(samples),
        )

    def _front(
        self, searcher: Searcher, setting: Plan, samples: Collection[Sample]
    ) -> tuple[FrontPoint, ...]:
        """The front's plans were chosen on an earlier predictor, so some may no longer belong."""
        if not searcher.front:
            return ()
        problem = self._problem(self._target, setting, samples)
        masks = speed_front(problem, np.array(list(map(problem.encode, searcher.front))))
        plans = (self._space.deployed(problem.decode(mask), self._profile) for mask in masks)
        prediction = problem.predict(masks)
        speedups = prediction.speedup / self._space.aim.proxy_ratio
        return tuple(map(FrontPoint, plans, speedups.tolist(), prediction.accuracy.tolist()))

    def _problem(self, target: Target, setting: Plan, samples: Collection[Sample]) -> Any:
        return self._space.problem(self._profile, target, setting, samples, self._evaluator)
