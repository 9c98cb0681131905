"""`--max-drop` alone: a descent through ever faster models, each of which starts from the last."""

import copy
import shutil
import time
from dataclasses import replace
from typing import Any, NamedTuple

from vitprune.core.copying import copy_module
from vitprune.core.intervals import drop_interval
from vitprune.core.plan import Floats, Masks, Plan
from vitprune.core.result import Step
from vitprune.core.sequence import step_speedups, too_few_images, worst_case_drop
from vitprune.core.target import Target
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.finalists import Choice
from vitprune.outputs.run_folder import STEPS
from vitprune.pruning.inheritance import Update
from vitprune.pruning.metrics import Score
from vitprune.run import Run
from vitprune.spaces.base import SearchSpace
from vitprune.stages.recover import HALVING_IMAGES, recover
from vitprune.stages.search import search
from vitprune.stages.verify import write_model

# Of the time left after a step's search. A strict limit is settled in the first two steps.
STEP_SHARE = 0.55


class Outcome(NamedTuple):
    """A finetuned model, the search that found its plan, and the steps of a descent."""

    candidate: Candidate
    choice: Choice | None = None
    steps: tuple[Step, ...] = ()


def descend(space: SearchSpace, profile: Any, evaluator: Evaluator, run: Run, least: float) -> Outcome:
    """The fastest model that passes. `least` is the speed-up that needs no pruning."""
    max_drop, reference = space.aim.target.max_drop or 0, evaluator.teacher.extended
    dense = reference.score(reference.dense_logits).correct
    speedups = step_speedups(least, space.speedup_ceiling(profile, evaluator.workload))
    steps: list[Step] = []
    if reason := too_few_images(max_drop, dense):
        run.log.note(reason)
        speedups = []
    shutil.rmtree(run.open_folder() / STEPS, ignore_errors=True)
    best: Outcome | None = None
    update, epochs, overhead = None, 0.0, 0.0
    for speedup in speedups:
        if steps and steps[-1].speedup * space.aim.proxy_ratio >= speedup:
            continue
        # A step that gets no finetuning would fail for that alone.
        if steps and run.deadline.seconds_left <= 2 * overhead:
            run.log.note("The time left is too short for another step. Give a longer --time-limit to go on.")
            break
        share, started = 1 if speedup == speedups[-1] else STEP_SHARE, time.monotonic()
        deadline, target = run.deadline.share(share), Target(speedup)
        run.log.tag_prefix = f"step {len(steps) + 1}/" if steps else ""
        with run.stage("profile"):
            aimed = space.aimed_at(profile, target, evaluator, deadline.share(space.search_share))
        choice = search(space, aimed, target, evaluator, run, deadline)
        candidate = choice.candidate
        assert candidate
        repaired = copy.deepcopy(candidate.model.state_dict())
        if not (update and _inherit(candidate, update, evaluator)):
            epochs = 0.0
        overhead = time.monotonic() - started
        candidate = recover(candidate, evaluator, run, run.deadline.share(share), epochs, is_step=True)
        update = Update.between(repaired, candidate.model, evaluator.kept(candidate.plan))
        epochs = candidate.recovery.epochs if candidate.recovery else 0.0
        with run.stage("compress"):
            candidate, score = _deployed(candidate, evaluator)
        steps.append(_measure(len(steps) + 1, candidate, dense, score, max_drop, evaluator, run))
        if not steps[-1].passes:
            break
        best = Outcome(candidate, choice)
        run.best_model = candidate.model, evaluator.workload.card.pruned(candidate.plan)
    run.log.tag_prefix = ""
    if not best:
        run.log.note("No pruned model is sure to keep --max-drop, so no layer is changed.")
    return (best or Outcome(evaluator.candidate(Plan())))._replace(steps=tuple(steps))


def _inherit(candidate: Candidate, update: Update, evaluator: Evaluator) -> bool:
    """Adds the last step's update in place, if that lowers the logit error."""
    updated, plan = copy_module(candidate.model), candidate.plan
    update.add_to(updated, evaluator.kept(plan))
    before, after = (
        evaluator.teacher.score(each, plan.image_size, HALVING_IMAGES).logit_error
        for each in (candidate.model, updated)
    )
    if after < before:
        candidate.model.load_state_dict(updated.state_dict())
    return after < before


def _deployed(candidate: Candidate, evaluator: Evaluator) -> tuple[Candidate, Score]:
    """The candidate with its score at the plan's precisions, and that score on the extended selection."""
    plan, recovery, teacher = candidate.plan, candidate.recovery, evaluator.teacher
    model = evaluator.engine(candidate.model, plan) if plan.is_quantized else candidate.model
    extended = teacher.score(model, plan.image_size, is_extended=True)
    if plan.is_quantized and recovery and recovery.epochs:
        score = extended if teacher.extended is teacher.selection else teacher.score(model, plan.image_size)
        candidate = replace(candidate, score=score, recovery=replace(recovery, finetuned=score.accuracy))
    return candidate, extended


def _measure(
    number: int,
    candidate: Candidate,
    dense: Masks | Floats,
    score: Score,
    max_drop: float,
    evaluator: Evaluator,
    run: Run,
) -> Step:
    """The step's figures. Its model is stored, so that it can be exported."""
    plan, correct = candidate.plan, score.correct
    speedup, bound = evaluator.deployed_speedup(plan).measured, worst_case_drop(dense, correct)
    class_drop, class_limit = score.class_drop_points, run.config.max_class_drop
    harms_class = class_limit is not None and class_drop > class_limit
    passes = bound <= max_drop and not harms_class
    step = Step(number, plan, speedup, drop_interval(dense, correct).measured, bound, passes, len(correct))
    run.log.note(
        f"Step {number}, at {speedup:.2f}x over the dense float model, lost {step.drop_points:z.1f} points "
        f"on {len(correct)} selection images, both measured. With the margin for chance that is "
        f"{bound:z.1f}: {'within' if bound <= max_drop else 'over'} the limit."
        + f" One class lost {class_drop:.1f} points, which is over --max-class-drop."
        * harms_class
    )
    with run.stage("verify"):
        folder = run.open_folder() / STEPS / str(number)
        folder.mkdir(parents=True)
        write_model(folder, candidate, evaluator.workload.card.pruned(plan), evaluator)
    return step
