"""A run: from a model, images and a target to a smaller model whose speed and accuracy were measured."""

from dataclasses import replace
from typing import Any

from vitprune.bisection import fastest_within
from vitprune.core.config import Config
from vitprune.core.plan import Floats, Masks, Plan
from vitprune.core.progress import Deadline, Progress
from vitprune.core.result import Result
from vitprune.core.storage import read_json
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.finalists import Choice
from vitprune.run import Run
from vitprune.spaces import SPACES
from vitprune.spaces.base import SearchSpace
from vitprune.stages.load import load, open_evaluator
from vitprune.stages.profile import measure_profile
from vitprune.stages.recover import recover, repair_given
from vitprune.stages.search import search
from vitprune.stages.verify import verify
from vitprune.workload import Objects

# A finetuned model, and the search that found its plan.
Attempt = tuple[Candidate, Choice | None]


def run(config: Config, progress: Progress, given: Objects = Objects()) -> Result:
    """Loads, profiles, searches, recovers and verifies. `--env` picks the search space, and nothing else."""
    with Run(config, progress) as run:
        space = SPACES[config.env](config, run.log)
        if config.on_profile_alone:
            return _stop_early(space, None, run)
        plan = read_json(config.plan, Plan) if config.plan else None
        with run.stage("load"):
            workload = load(config, run.log, given)
            if finished := run.finished_result(plan, workload.inputs_digest):
                return finished
            evaluator = open_evaluator(space, workload, run)
        if config.stop_after:
            return _stop_early(space, evaluator, run)

        result = Result(config.env, workload.metric_name, config.target, workload.deployment)
        if plan is not None:
            candidate = recover(repair_given(plan, space, evaluator, run), evaluator, run, run.deadline)
            return run.finish(verify(_with_plan(result, plan, "user", space), candidate, evaluator, run))

        profile = measure_profile(space, evaluator, run)
        candidate, choice = _meet_target(space, profile, evaluator, run)
        result = verify(_with_plan(result, candidate.plan, "none", space), candidate, evaluator, run)
        return run.finish(space.describe(choice.added_to(result) if choice else result, profile, run))


def _meet_target(space: SearchSpace, profile: Any, evaluator: Evaluator, run: Run) -> Attempt:
    """One search and recovery; for `--max-drop` alone, a bisection over several."""
    target = run.config.target

    def attempt(aim: Target, deadline: Deadline) -> Attempt:
        choice = search(space, profile, aim, evaluator, run, deadline)
        assert choice.candidate
        return recover(choice.candidate, evaluator, run, deadline), choice

    if target.max_drop is None or not target.wants_fastest:
        # The most accurate plan that keeps the other limits is the likeliest to keep the drop as well.
        return attempt(replace(target, max_drop=None), run.deadline)

    def attempt_at(speedup: float, attempts_left: int) -> tuple[Attempt, Masks | Floats]:
        candidate, choice = attempt(Target(speedup), run.deadline.share(1 / attempts_left))
        return (candidate, choice), candidate.score.correct

    dense, greatest = evaluator.teacher.dense_score.correct, space.greatest_speedup(profile)
    if best := fastest_within(target.max_drop, dense, greatest, attempt_at, run.log):
        return best
    run.log.note("No pruned model is sure to keep --max-drop, so no layer is changed.")
    return evaluator.candidate(Plan()), None


def _stop_early(space: SearchSpace, evaluator: Evaluator | None, run: Run) -> Result:
    """`--stop-after`: a profile, or a plan with a predicted verdict."""
    config, target = run.config, run.config.target
    profile = measure_profile(space, evaluator, run)
    result = Result(config.env, profile.metric, target, profile.deployment)
    if config.stop_after == "search":
        choice = search(space, profile, target, evaluator, run, run.deadline)
        winner = choice.winner
        keeps_drop = target.max_drop is None or winner.predicted_drop_points <= target.max_drop
        result = choice.added_to(_with_plan(result, winner.result.plan, "none", space))
        result = replace(result, target_met=not winner.shortfall and keeps_drop)
    return run.finish(space.describe(result, profile, run))


def _with_plan(result: Result, plan: Plan, found_by: str, space: SearchSpace) -> Result:
    return replace(
        result, plan=plan, found_by=found_by, on_target=space.forecast(plan) if space.table else None
    )
