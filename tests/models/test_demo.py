import torch

from tests.helpers import tiny_vit
from vitprune.core.card import Preprocessing
from vitprune.core.progress import SILENT
from vitprune.data.datasets import read_digits
from vitprune.models import demo
from vitprune.models.source_model import SourceModel


def test_every_layer_is_finetuned_and_the_runs_seed_changes_nothing(monkeypatch):
    monkeypatch.setattr(demo, "FINETUNING_EPOCHS", 1)
    weights = []
    for seed in (1, 2):
        source = SourceModel(tiny_vit(), Preprocessing((3, 16, 16), (0.5,) * 3, (0.5,) * 3))
        torch.manual_seed(seed)
        weights.append(demo.finetune(source, read_digits(), SILENT).module.state_dict())
    torch.testing.assert_close(*weights)
    for name, before in tiny_vit().named_parameters():
        assert not torch.equal(weights[0][name], before), name
