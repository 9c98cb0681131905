"""A run: from a model, images and a target to a faster model whose speed and accuracy were measured."""

from dataclasses import replace
from functools import partial
from typing import Any

from vitprune import migrations
from vitprune.aiming import check_recoverable, speedup_in_reach, take_aim
from vitprune.baselines.table import Baselines, Row
from vitprune.core.config import Config
from vitprune.core.errors import OutOfReachError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.storage import read_json
from vitprune.descent import Outcome, descend
from vitprune.evaluator.evaluator import Evaluator
from vitprune.reopening import reopen
from vitprune.run import Run
from vitprune.spaces import SPACES
from vitprune.spaces.base import SearchSpace
from vitprune.stages.load import load, open_evaluator
from vitprune.stages.profile import measure_baselines, measure_profile
from vitprune.stages.recover import recover, recover_choice, repair_given
from vitprune.stages.search import search
from vitprune.stages.verify import verify
from vitprune.workload import Objects


def run(config: Config, progress: Progress, given: Objects = Objects()) -> Result:
    """Loads, profiles, searches, recovers and verifies. `--env` picks the search space, and nothing else."""
    config = migrations.resumed_config(config)
    with Run(config, progress) as run:
        space = SPACES[config.env](config, run.log)
        if config.on_profile_alone:
            return _stop_early(space, None, None, run)
        plan = read_json(config.plan, Plan) if config.plan else None
        with run.stage("load"):
            workload = load(config, run.log, given)
            if finished := run.finished_result(plan, workload.inputs_digest):
                return reopen(finished, space, workload, run)
            evaluator = open_evaluator(space, workload, run)
        baselines = measure_baselines(space, evaluator, run) if config.measures_baselines else None
        if config.stop_after:
            return _stop_early(space, evaluator, baselines, run)
        result = evaluator.new_result(config)
        if plan is not None:
            candidate = recover(repair_given(plan, space, evaluator, run), evaluator, run, run.deadline)
            return run.finish(
                verify(_with_plan(result, plan, "user", space), candidate, evaluator, baselines, run)
            )
        if config.optimize and baselines:
            return run.finish(_optimize(result, space, evaluator, baselines, run))
        space.aim = take_aim(space, evaluator, baselines)
        profile = measure_profile(space, evaluator, run)
        outcome = _meet_target(space, profile, evaluator, run)
        return run.finish(_verify_outcome(result, outcome, space, profile, evaluator, baselines, run))


def _optimize(
    result: Result, space: SearchSpace, evaluator: Evaluator, baselines: Baselines, run: Run
) -> Result:
    """The same search, unless a baseline meets the target, or is the best that there is."""
    target = run.config.target

    def deliver(row: Row, reason: str, **fields: Any) -> Result:
        run.log.note(f"{reason}, so the baseline {row.conversion.name} is delivered.")
        candidate = baselines.candidate(row)
        delivered = replace(result, plan=candidate.plan, found_by=row.conversion.name, **fields)
        return verify(delivered, candidate, evaluator, baselines, run)

    if row := baselines.meeting(target):
        return deliver(row, "The target needs no pruning")
    space.aim = take_aim(space, evaluator, baselines)
    free = baselines.best.over(baselines.in_float(baselines.runtime)).measured * space.aim.proxy_ratio
    try:
        profile = measure_profile(space, evaluator, run, partial(check_recoverable, space, evaluator, free))
    except OutOfReachError as error:
        reach = max(speedup_in_reach(space, error.profile, target.max_drop or 0), free)
        run.log.note(f"{error} In reach, as predicted, is a model that is {space.aim.in_words(reach)}.")
        return deliver(baselines.best, "Nothing is searched", speedup_in_reach=space.aim.as_asked(reach))
    outcome = _meet_target(space, profile, evaluator, run, least_speedup=free)
    candidate = outcome.candidate
    if target.wants_fastest and candidate.plan == Plan():
        return deliver(baselines.best, "No pruned model is left", steps=outcome.steps)
    limits_size = target.max_size_mb or target.fewer_params or target.budget
    speedup = evaluator.deployed_speedup(candidate.plan).measured
    if not limits_size and (row := baselines.beating(speedup, candidate.score)):
        return deliver(row, "No pruned model was better in speed or accuracy", steps=outcome.steps)
    return _verify_outcome(result, outcome, space, profile, evaluator, baselines, run)


def _meet_target(
    space: SearchSpace, profile: Any, evaluator: Evaluator, run: Run, least_speedup: float = 1.0
) -> Outcome:
    """One search and recovery; for `--max-drop` alone, a descent through several."""
    target = space.aim.target
    if target.wants_fastest:
        return descend(space, profile, evaluator, run, least_speedup)
    # The most accurate plan that keeps the other limits is the likeliest to keep the drop as well.
    choice = search(space, profile, replace(target, max_drop=None), evaluator, run, run.deadline)
    return Outcome(*recover_choice(choice, evaluator, run))


def _verify_outcome(
    result: Result,
    outcome: Outcome,
    space: SearchSpace,
    profile: Any,
    evaluator: Evaluator,
    baselines: Baselines | None,
    run: Run,
) -> Result:
    candidate, choice, steps = outcome
    result = replace(_with_plan(result, candidate.plan, "none", space), steps=steps)
    result = verify(result, candidate, evaluator, baselines, run)
    return space.describe(choice.added_to(result) if choice else result, profile, run)


def _stop_early(
    space: SearchSpace, evaluator: Evaluator | None, baselines: Baselines | None, run: Run
) -> Result:
    """`--stop-after`: a profile, or a plan with a predicted verdict."""
    config = run.config
    space.aim = take_aim(space, evaluator, baselines)
    profile, target = measure_profile(space, evaluator, run), space.aim.target
    deployment = evaluator.runtime.deployment if evaluator and not space.table else profile.deployment
    result = Result(config.env, profile.metric, config.target, deployment)
    if evaluator:
        result = replace(evaluator.new_result(config), metric=profile.metric, deployment=deployment)
    if baselines:
        result = replace(result, baselines=baselines.figures(), best_baseline=baselines.best.conversion.name)
    if config.stop_after == "search":
        choice = search(space, profile, target, evaluator, run, run.deadline)
        winner = choice.winner
        missed = [name for name in config.target.phrases() if name != "max_drop" and winner.shortfall]
        missed += ["max_drop"] * (
            target.max_drop is not None and winner.predicted_drop_points > target.max_drop
        )
        result = choice.added_to(_with_plan(result, winner.result.plan, "none", space))
        result = replace(result, target_met=not (missed or winner.shortfall), missed=tuple(missed))
    return run.finish(space.describe(result, profile, run))


def _with_plan(result: Result, plan: Plan, found_by: str, space: SearchSpace) -> Result:
    return replace(
        result, plan=plan, found_by=found_by, on_target=space.forecast(plan) if space.table else None
    )
