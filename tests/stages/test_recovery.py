import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import TINY, TINY_NAME, tiny_vit
from vitprune import Plan
from vitprune.core.config import Config
from vitprune.core.profile import Deployment
from vitprune.core.progress import NO_DEADLINE, SILENT
from vitprune.stages import recovery
from vitprune.stages.effort import choose_effort
from vitprune.stages.load import load


@pytest.fixture
def teacher(images, tmp_path):
    save_file(tiny_vit().state_dict(), tmp_path / "dense.safetensors")
    config = Config(TINY_NAME, tmp_path / "dense.safetensors", TINY, data=images)
    workload = load(config, Deployment("cpu", "torch", 1, 1), None, None, SILENT)
    return recovery.Teacher(workload, choose_effort(workload, config, 1, NO_DEADLINE), SILENT)


def test_a_repair_that_harms_a_plan_with_all_its_layers_is_undone(teacher, monkeypatch):
    monkeypatch.setattr(recovery, "repair_plan", lambda model, *_: torch.nn.init.zeros_(model.head.weight))
    candidate = teacher.repair(Plan(merge=(2,), merge_kind="ward"))
    assert candidate.model.head.weight.any()
    assert candidate.score.rank == teacher.score(candidate.model).rank
