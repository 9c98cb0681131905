import torch

from tests.joint_models import open_evaluator as open_joint_evaluator
from tests.joint_models import rows_for, tiny_mlp
from tests.models.trained import open_evaluator
from vitprune import Plan
from vitprune.evaluator import worker


def test_a_repair_that_harms_a_plan_with_all_its_layers_is_undone(images, monkeypatch):
    monkeypatch.setattr(
        worker, "repair_stream", lambda model, *_, **__: torch.nn.init.zeros_(model.head.weight)
    )
    evaluator = open_evaluator(images)
    candidate = evaluator.candidate(Plan(merge=(2,), merge_kind="ward"))
    assert candidate.model.head.weight.any()
    assert candidate.score.rank == evaluator.teacher.score(candidate.model).rank


def test_plans_that_print_alike_keep_their_own_scores_in_the_journal(tmp_path):
    mild, harsh = Plan(widths={"3": 56}), Plan(widths={"3": 8})
    assert str(mild) == str(harsh)
    errors = []
    for plan in (mild, harsh):
        evaluator = open_joint_evaluator(tiny_mlp(), rows_for(tiny_mlp()))
        evaluator.journal.open(tmp_path)
        errors.append(evaluator.score(plan).logit_error)
        evaluator.journal.close()
    assert errors[1] > 2 * errors[0]
