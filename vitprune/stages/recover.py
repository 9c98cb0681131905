"""Recover: the finetuning of a repaired model, with the dense model as its teacher."""

from dataclasses import replace

from vitprune.bisection import is_worth_keeping
from vitprune.core.plan import Plan
from vitprune.core.progress import Deadline
from vitprune.core.result import Recovery
from vitprune.evaluator.evaluator import Candidate, Evaluator
from vitprune.pruning.trainer import TrainOptions
from vitprune.run import Run
from vitprune.spaces.base import SearchSpace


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


def recover(repaired: Candidate, evaluator: Evaluator, run: Run, deadline: Deadline) -> Candidate:
    """The candidate after finetuning, which changes its model in place."""
    config, plan, dense = run.config, repaired.plan, evaluator.teacher.dense_score

    def offer(candidate: Candidate) -> Candidate:
        if is_worth_keeping(config.target, dense, candidate.score):
            run.best_model = candidate.model, evaluator.workload.card.pruned(plan)
        return candidate

    with run.stage("compress"):
        cut = _unrepaired_accuracy(offer(repaired).plan, evaluator)
        options = TrainOptions(config.most_epochs, deadline, seed=config.seed, recipe=config.recipe)
        score, epochs = evaluator.train(repaired.model, plan, repaired.score, options, is_resumable=True)
        if plan.is_quantized and epochs:
            score = evaluator.deployed_score(repaired.model, plan)
    recovery = Recovery(dense.accuracy, cut, repaired.score.accuracy, score.accuracy, epochs)
    return offer(replace(repaired, score=score, recovery=recovery))


def _unrepaired_accuracy(plan: Plan, evaluator: Evaluator) -> float | None:
    """None for channels and bits, and for a gated FFN, which has no form without a repair."""
    pruner = evaluator.workload.pruner
    identities = pruner.identity_replacements()
    if plan.widths or plan.is_quantized or any(identities[block].linear_ffn is None for block in plan.gelu):
        return None
    return evaluator.teacher.score(pruner.view(plan, identities), plan.image_size).accuracy
