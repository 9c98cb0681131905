"""`--task features`."""

import onnxruntime
import pytest
import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

import vitprune
from tests.helpers import FAMILIES, slow, tiny_model
from tests.test_families import BRIEF, images_for
from vitprune import InputError, Plan
from vitprune.cli import main
from vitprune.data.datasets import read_dataset
from vitprune.pruning.families.backbone import Backbone
from vitprune.pruning.pruner import Pruner


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_backbone_with_nothing_cut_gives_every_feature_of_the_stock_model(family):
    dense = tiny_model(family)
    backbone, images = Pruner(Backbone(dense)).prune(Plan()), images_for(dense, 2)
    for method in ("forward_features", "forward_intermediates"):
        ours, stock = (getattr(model, method)(images) for model in (backbone, dense))
        torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["deit", slow("swin")])
def test_run_reports_the_cosine_of_all_tokens_and_delivers_feature_maps(family, tmp_path, capsys):
    dense = tiny_model(family)
    data = TensorDataset(images_for(dense, 340))
    result = vitprune.compress(dense, data, task="features", budget=2, out=tmp_path, **BRIEF)
    model, images = vitprune.load(tmp_path), torch.stack([each.read() for each in read_dataset(data).test])
    with torch.no_grad():
        (features, maps), (dense_features, dense_maps) = (
            each.forward_intermediates(images) for each in (model, dense)
        )
    assert [each.shape for each in maps] == [each.shape for each in dense_maps]
    cosine = functional.cosine_similarity(features, dense_features, dim=-1).mean().item()
    assert (result.metric, result.pruned.accuracy) == ("similarity", pytest.approx(100 * cosine, abs=1e-3))
    assert result.drop_points.low < 100 - result.pruned.accuracy < result.drop_points.high
    assert result.recovery.repaired > result.recovery.cut
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["features"], {"images": images.numpy()}
    )
    torch.testing.assert_close(torch.tensor(exported[0]), features.flatten(1, -2), atol=1e-3, rtol=1e-3)
    assert main(["predict", str(tmp_path), "cat.jpg"]) == 2
    assert "backbone" in capsys.readouterr().err


def test_other_levers_are_refused(images):
    with pytest.raises(InputError, match="when it classifies"):
        vitprune.compress(tiny_model("vit"), images, task="features", levers="depth,tokens")
