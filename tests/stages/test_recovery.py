import pytest
import torch

from tests.inputs.trained import open_lab
from vitprune import Plan
from vitprune.stages import workshop


@pytest.fixture
def teacher(images):
    return open_lab(images).teacher


def test_a_repair_that_harms_a_plan_with_all_its_layers_is_undone(teacher, monkeypatch):
    monkeypatch.setattr(workshop, "repair_plan", lambda model, *_: torch.nn.init.zeros_(model.head.weight))
    candidate = teacher.repair(Plan(merge=(2,), merge_kind="ward"))
    assert candidate.model.head.weight.any()
    assert candidate.score.rank == teacher.score(candidate.model).rank
