"""Recover: the finetuning of a repaired model, with the dense model as its teacher."""

import math
from dataclasses import replace

from vitprune.compression.space import SearchSpace
from vitprune.core.digest import digest
from vitprune.core.plan import Plan
from vitprune.core.result import Recovery
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.pruning.sizes import count_macs
from vitprune.pruning.trainer import TrainOptions
from vitprune.run import Run
from vitprune.store.journal import plan_key

FINETUNING = "finetuning"
# A training step takes about as long as this many forward passes.
TRAINING_PASSES = 4
# How often a run's only finetuning is validated, which draws its curve. A step's is validated at its end.
VALIDATIONS = 3
# With less time than this many validations take, it is validated at its end alone.
CURVE_VALIDATIONS = 20
# A model matches its teacher if it gives the same answers, and its logit error is this share of their spread.
MATCHED_AGREEMENT, MATCHED_ERROR = 99.9, 0.1


def repair_given(plan: Plan, space: SearchSpace, evaluator: Evaluator, run: Run) -> Candidate:
    """The plan of `--plan` after the full repair. It is checked before any file is written."""
    workload = evaluator.workload
    workload.pruner.check(plan, workload.runtime.linear_precisions)
    if space.device:
        space.device.speedup(plan)
    with run.stage("compress"):
        evaluator.quantize(workload.float_engine(evaluator.build(plan, None), plan), plan, 1)
        run.open_folder()
        return evaluator.candidate(plan, in_float=True)


def recover(repaired: Candidate, evaluator: Evaluator, run: Run) -> Candidate:
    """Returns a run's only model after all the finetuning that the run allows, and as it is deployed."""
    run.best_model = repaired.model, evaluator.workload.card.pruned(repaired.plan)
    validation_seconds = len(repaired.score.divergences) * evaluator.budget.image_seconds
    has_curve = run.pacer.has_time("a curve", CURVE_VALIDATIONS * validation_seconds)
    finetuned = finetune(
        repaired, evaluator, run, FINETUNING, 1.0, validations=VALIDATIONS if has_curve else 1
    )
    with run.stage("compress"):
        return deploy(finetuned, evaluator)


def finetune(
    start: Candidate,
    evaluator: Evaluator,
    run: Run,
    name: str,
    share: float,
    most_epochs: float = math.inf,
    validations: int = 1,
    is_step: bool = True,
    is_further: bool = False,
) -> Candidate:
    """Finetunes a model in place for this share of the time left, and returns it with its score in float."""
    config, plan, model, teacher = run.config, start.plan, start.model, evaluator.teacher
    epochs = min(config.most_epochs, most_epochs)
    with run.stage("compress"):
        recovery, dense = start.recovery, teacher.dense_score.accuracy
        recovery = recovery or Recovery(
            dense, _unrepaired_accuracy(plan, evaluator), start.score.accuracy, None, 0.0
        )
        start = replace(start, recovery=recovery)
        # The trainer validates in float, and compares its checkpoints with this score.
        before = teacher.score(model, plan.image_size) if start.engine and epochs else start.score
        # Epochs that the user asked for are trained in any case.
        if not epochs or (
            config.most_epochs == math.inf and matches_teacher(replace(start, score=before), evaluator)
        ):
            return start
        if config.recipe == "quick":
            seconds = teacher.seconds_to_read
            if seconds and not run.pacer.has_time("the teacher", seconds, steps=1):
                return start
            # The teacher's outputs are computed here, so that their time is not taken for the training's.
            teacher.targets({})
        card = evaluator.workload.card
        macs = count_macs(model, card.pruned(plan).input_shape) / count_macs(
            evaluator.workload.original.dense, card.input_shape
        )
        image_seconds = TRAINING_PASSES * macs * evaluator.budget.image_seconds
        earlier = round(recovery.epochs)
        options = TrainOptions(
            epochs, validations, config.seed + earlier, recipe=config.recipe, is_further=is_further
        )
        pace = run.pacer.pace(f"{name} {digest(plan_key(plan).encode())}", share, image_seconds, is_step)
        with run.stage("finetune"):
            score, trained = evaluator.train(model, plan, before, options, name, pace)
    if not trained:
        return start
    return Candidate(
        plan, model, score, replace(recovery, finetuned=score.accuracy, epochs=recovery.epochs + trained)
    )


def deploy(candidate: Candidate, evaluator: Evaluator) -> Candidate:
    """Returns the candidate with its engine and that engine's score, if its plan is quantized."""
    if candidate.engine or not candidate.plan.is_quantized:
        return candidate
    deployed, recovery = evaluator.scored(candidate.model, candidate.plan), candidate.recovery
    if recovery:
        accuracy = deployed.score.accuracy
        recovery = (
            replace(recovery, finetuned=accuracy) if recovery.epochs else replace(recovery, repaired=accuracy)
        )
    return replace(deployed, recovery=recovery)


def matches_teacher(candidate: Candidate, evaluator: Evaluator) -> bool:
    """Tells whether a model is so near the dense one that finetuning has nothing left to teach it."""
    score, spread = candidate.score, evaluator.teacher.selection.logit_std
    is_near = score.agreement >= MATCHED_AGREEMENT and score.logit_error <= MATCHED_ERROR * spread
    return is_near or candidate.plan.in_float == Plan()


def _unrepaired_accuracy(plan: Plan, evaluator: Evaluator) -> float | None:
    """None for channels and bits, and for a gated FFN, which has no form without a repair."""
    pruner = evaluator.workload.pruner
    identities = pruner.identity_replacements()
    is_gated = any(identities[block].linear_ffn is None for block in plan.gelu)
    if plan.widths or plan.is_quantized or is_gated or evaluator.base_size:
        return None
    return evaluator.teacher.score(pruner.view(plan, identities), plan.image_size).accuracy
