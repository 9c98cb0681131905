"""Recover: the finetuning of a repaired model, with the dense model as its teacher."""

import math
from dataclasses import replace

from vitprune.core.plan import Plan
from vitprune.core.progress import Deadline
from vitprune.core.result import Recovery
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.finalists import Choice
from vitprune.halving import halve
from vitprune.outputs.journal import plan_key
from vitprune.pruning.trainer import TrainOptions
from vitprune.run import Run
from vitprune.spaces.base import SearchSpace

FINETUNING = "finetuning"
HALVING_SHARE, HALVING_IMAGES = 0.12, 320


def repair_given(plan: Plan, space: SearchSpace, evaluator: Evaluator, run: Run) -> Candidate:
    """The plan of `--plan` after the full repair. It is checked before any file is written."""
    workload = evaluator.workload
    workload.pruner.check(plan, workload.runtime.linear_precisions)
    if space.table:
        space.forecast(plan)
    with run.stage("compress"):
        evaluator.quantize(workload.float_engine(evaluator.build(plan, None), plan), plan, 1)
        run.open_folder()
        return evaluator.candidate(plan)


def recover_choice(choice: Choice, evaluator: Evaluator, run: Run) -> tuple[Candidate, Choice]:
    """The finetuned model. Where finetuning fills a time limit, a short one first chooses among rivals."""
    assert choice.candidate
    finalists = [(choice.winner, choice.candidate), *choice.rivals]
    epochs = {candidate.plan: 0.0 for _, candidate in finalists}
    count = len(choice.candidate.score.divergences)
    # A metric needs every class, however rare.
    count = count if evaluator.workload.metric else min(count, HALVING_IMAGES)

    def train(finalist: int, number: int, deadline: Deadline) -> float:
        candidate = finalists[finalist][1]
        model, plan = candidate.model, candidate.plan
        before = evaluator.teacher.score(model, plan.image_size, count)
        options = TrainOptions(
            math.inf, deadline, 1, run.config.seed + 1 + number, earlier_epochs=epochs[plan]
        )
        score, trained = evaluator.train(model, plan, before, options, f"halving {number}")
        epochs[plan] += trained
        return score.logit_error

    # A resumed run goes on with the plan that it was finetuning.
    begun = [each for each in finalists if run.journal.has(f"{FINETUNING} {plan_key(each[1].plan)}")]
    winner, candidate = (begun or finalists)[0]
    if choice.rivals and not begun and run.config.most_epochs == math.inf:
        with run.stage("compress"):
            # Or the first finalist would spend its time on them.
            evaluator.teacher.targets(evaluator.kept(candidate.plan))
            winner, candidate = finalists[
                halve(range(len(finalists)), train, run.deadline.share(HALVING_SHARE))
            ]
        run.log.note(
            f"After a short finetuning, the plan of {winner.result.name} had the least logit error of "
            f"{len(finalists)} finalists, measured on {count} selection images."
        )
    recovered = recover(candidate, evaluator, run, run.deadline, epochs[candidate.plan])
    if winner is not choice.winner:
        reversal = (
            f"After a short finetuning {winner.result.name.upper()} was ahead, so its plan is delivered."
        )
        choice = replace(choice, winner=winner, comparison=f"{choice.comparison} {reversal}")
    return recovered, choice


def recover(
    repaired: Candidate,
    evaluator: Evaluator,
    run: Run,
    deadline: Deadline,
    earlier_epochs: float = 0.0,
    is_step: bool = False,
) -> Candidate:
    """The candidate after finetuning, which changes its model in place. Its score is that of the repair.

    A step of a descent is validated once and in float, and Ctrl-C saves it only after it has passed its test.
    """
    config, plan, model, teacher = run.config, repaired.plan, repaired.model, evaluator.teacher
    # Without a cut, the float model is its own teacher, so a time limit is not worth filling.
    most_epochs = 0 if plan.in_float == Plan() and config.most_epochs == math.inf else config.most_epochs
    if not is_step:
        run.best_model = model, evaluator.workload.card.pruned(plan)
    with run.stage("compress"):
        cut = _unrepaired_accuracy(plan, evaluator)
        # The trainer validates in float, and compares its checkpoints with this score.
        is_stale = earlier_epochs or (plan.is_quantized and most_epochs)
        before = teacher.score(model, plan.image_size) if is_stale else repaired.score
        validations = 1 if is_step or run.cutoff.passed else TrainOptions.validations
        options = TrainOptions(
            most_epochs,
            deadline,
            validations,
            config.seed,
            recipe=config.recipe,
            earlier_epochs=earlier_epochs,
        )
        score, epochs = evaluator.train(model, plan, before, options, FINETUNING)
        epochs += earlier_epochs
        if not epochs:
            score = repaired.score
        elif plan.is_quantized and not is_step:
            score = evaluator.deployed_score(model, plan)
    finetuned = score.accuracy if epochs else None
    recovery = Recovery(teacher.dense_score.accuracy, cut, repaired.score.accuracy, finetuned, epochs)
    return replace(repaired, score=score, recovery=recovery)


def _unrepaired_accuracy(plan: Plan, evaluator: Evaluator) -> float | None:
    """None for channels and bits, and for a gated FFN, which has no form without a repair."""
    pruner = evaluator.workload.pruner
    identities = pruner.identity_replacements()
    if plan.widths or plan.is_quantized or any(identities[block].linear_ffn is None for block in plan.gelu):
        return None
    return evaluator.teacher.score(pruner.view(plan, identities), plan.image_size).accuracy
