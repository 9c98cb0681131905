"""A run: from a model, images and a target to a faster model whose speed and accuracy were measured."""

import math
from dataclasses import replace

from vitprune.compression.aiming import take_aim
from vitprune.compression.describing import described
from vitprune.compression.loop import Compression
from vitprune.compression.opening import measure_baselines, open_evaluator
from vitprune.compression.profiling import measure_profile
from vitprune.compression.recovery import deploy, recover, repair_given
from vitprune.compression.search import search
from vitprune.compression.space import SearchSpace
from vitprune.compression.steps import Outcome
from vitprune.compression.target_device import on_table_runtime
from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan
from vitprune.core.progress import Progress
from vitprune.core.result import Result
from vitprune.core.storage import read_json
from vitprune.evaluator.baselines import Baselines, Row
from vitprune.evaluator.evaluator import Evaluator
from vitprune.evaluator.reopening import reopen
from vitprune.evaluator.verification import verify
from vitprune.loading.load import load
from vitprune.run import Run
from vitprune.store import migrations
from vitprune.store.run_folder import PROFILE
from vitprune.workload import Objects


def run(config: Config, progress: Progress, given: Objects = Objects()) -> Result:
    """Loads a model, measures its baselines, compresses it and verifies the result."""
    config = on_table_runtime(migrations.resumed_config(config))
    with Run(config, progress) as run:
        space = SearchSpace(config, run.log, given.searchers)
        if config.on_profile_alone:
            return _stop_early(space, None, None, run)
        plan = read_json(config.plan, Plan) if config.plan else None
        with run.stage("load"):
            workload = load(config, run.log, given)
            finished = run.finished_result(plan, workload.inputs_digest)

        def prepare() -> tuple[Evaluator, Baselines | None]:
            with run.stage("load"):
                evaluator = open_evaluator(space, workload, run)
            return evaluator, measure_baselines(space, evaluator, run)

        if finished and not _is_extended(finished, config):
            return reopen(finished, workload, run, prepare)
        if finished:
            run.extend(finished)
        evaluator, baselines = prepare()
        if config.stop_after:
            return _stop_early(space, evaluator, baselines, run)
        if plan is None:
            return run.finish(_compress(space, evaluator, baselines, run, finished))
        candidate = recover(repair_given(plan, space, evaluator, run), evaluator, run)
        result = _with_plan(evaluator.new_result(config), plan, "user", space, baselines)
        return run.finish(verify(result, candidate, evaluator, baselines, run))


def _is_extended(finished: Result, config: Config) -> bool:
    """Tells whether a finished run is given a longer time limit, and so goes on from its steps."""
    if not (finished.time_limit and config.time_limit and config.time_limit > finished.time_limit):
        return False
    if not finished.steps or config.stop_after:
        raise InputError(
            f"The run in {config.out} has ended, and cannot go on from any step. For a longer --time-limit, "
            "choose a new --out."
        )
    return True


def _compress(
    space: SearchSpace, evaluator: Evaluator, baselines: Baselines | None, run: Run, finished: Result | None
) -> Result:
    """Verifies the best model of the loop. `optimize` delivers a baseline where that is as good."""
    result, target = evaluator.new_result(run.config), run.config.target
    offered = baselines if run.config.optimize else None

    def deliver(row: Row, reason: str) -> Result:
        assert baselines
        run.log.note(f"{reason}, so you get the free conversion {row.conversion.name}.")
        candidate = baselines.candidate(row)
        delivered = _with_plan(result, candidate.plan, row.conversion.name, space, baselines)
        return verify(delivered, candidate, evaluator, baselines, run)

    if offered and (row := offered.meeting(target)):
        return deliver(row, "The target needs no pruning")
    if offered and run.config.fallback and offered.best.latency_ms > (target.latency_ms or math.inf):
        raise InputError(
            f"With --fallback, a hard image also runs {offered.best.conversion.name}, which takes a measured "
            f"{offered.best.latency_ms:.3g} ms. Raise --latency-ms, or leave out --fallback."
        )
    compression = Compression(space, evaluator, baselines, run)
    outcome = compression.compress(finished)
    result = replace(result, steps=tuple(compression.steps.figures))
    if not outcome and offered:
        return deliver(offered.best, "No pruned model is sure to stay within --max-drop")
    if not outcome:
        run.log.note("No pruned model is sure to stay within --max-drop, so no layer is changed.")
        evaluator.restart_from(None)
        outcome = Outcome(evaluator.candidate(Plan()), "none")
    with run.stage("compress"):
        candidate = compression.steps.with_fallback(deploy(outcome.candidate, evaluator))
    if offered and not (target.max_size_mb or target.fewer_params or target.budget):
        speedup = compression.steps.pair_speedup(candidate)
        if candidate.fallback and speedup <= compression.steps.free:
            return deliver(offered.best, "The small model passes on too many images to save time")
        if row := offered.beating(speedup, candidate.score):
            return deliver(row, "No pruned model was better in speed or accuracy")
    result = _with_plan(result, candidate.plan, outcome.found_by, space, baselines)
    result = verify(result, candidate, evaluator, baselines, run)
    if outcome.choice:
        result = outcome.choice.added_to(result)
    elif finished and finished.plan == result.plan:
        result = replace(
            result, searchers=finished.searchers, comparison=finished.comparison, front=finished.front
        )
    profile = compression.cutter.profile
    return described(result, profile, run.log) if profile else result


def _stop_early(
    space: SearchSpace, evaluator: Evaluator | None, baselines: Baselines | None, run: Run
) -> Result:
    """`--stop-after`: a profile, or a plan with a predicted verdict."""
    config = run.config
    if evaluator:
        profile = Compression(space, evaluator, baselines, run).prepare_search()
    else:
        space.aim = take_aim(space, None, None)
        profile = measure_profile(space, None, run)
        if config.stop_after != "profile":
            space.check_reachable(profile)
        run.write(PROFILE, profile)
    target = space.aim.target
    deployment = evaluator.runtime.deployment if evaluator and not space.device else profile.deployment
    result = Result(config.env, profile.metric, config.target, deployment)
    if evaluator:
        result = replace(evaluator.new_result(config), metric=profile.metric, deployment=deployment)
    if baselines:
        result = replace(result, baselines=baselines.figures(), best_baseline=baselines.best.conversion.name)
    if config.stop_after == "search":
        choice = search(space, profile, target, evaluator, run)
        winner, profile = choice.winner, profile.with_samples(choice.samples)
        run.write(PROFILE, profile)
        missed = [name for name in config.target.phrases() if name != "max_drop" and winner.shortfall]
        missed += ["max_drop"] * (
            target.max_drop is not None and winner.predicted_drop_points > target.max_drop
        )
        result = choice.added_to(_with_plan(result, winner.result.plan, "none", space, baselines))
        result = replace(result, target_met=not (missed or winner.shortfall), missed=tuple(missed))
    return run.finish(described(result, profile, run.log))


def _with_plan(
    result: Result, plan: Plan, found_by: str, space: SearchSpace, baselines: Baselines | None
) -> Result:
    best = baselines.best.conversion.name if baselines else None
    on_target = space.device.forecast(plan, found_by, best) if space.device else None
    return replace(result, plan=plan, found_by=found_by, on_target=on_target)
