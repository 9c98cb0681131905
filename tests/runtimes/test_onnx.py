"""Export and quantization, against PyTorch and against onnxruntime's own quantizer."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from tests.helpers import FAMILIES, ROOT, random_images, slow, tiny_model, tiny_vit
from vitprune import Plan
from vitprune.core.profile import Deployment
from vitprune.pruning.families.backbone import Backbone
from vitprune.pruning.pruner import Pruner
from vitprune.runtimes import onnx_export
from vitprune.runtimes.onnx import OnnxEngine, OnnxRuntime

RUNTIME = OnnxRuntime(Deployment("cpu", "onnx", 1, 1))
SHAPE, INT8 = (3, 16, 16), Plan(linear_precision="int8")


@torch.no_grad()
def assert_same_at_any_batch_size(engine, model, side=16):
    for images in (random_images(1, side), random_images(7, side)):
        torch.testing.assert_close(engine(images), model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_backbone", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_traced_and_gives_its_outputs_at_any_batch_size(family, is_backbone, monkeypatch):
    monkeypatch.setattr(onnx_export, "_capture", None)
    dense, side = tiny_model(family), FAMILIES[family][1]["img_size"]
    model = Pruner(Backbone(dense) if is_backbone else dense, drop_dead_tokens=True).prune(Plan((0,), (1,)))
    assert_same_at_any_batch_size(RUNTIME.build(model, (3, side, side), traceable=True), model, side)


@pytest.mark.parametrize("kind", ["tome", "gtp", "ward"])
def test_merging_is_traced(kind, monkeypatch):
    monkeypatch.setattr(onnx_export, "_capture", None)
    model = Pruner(tiny_vit(), drop_dead_tokens=True).prune(Plan((1,), merge=(3, 2), merge_kind=kind))
    assert_same_at_any_batch_size(RUNTIME.build(model, SHAPE, traceable=True), model)


@pytest.mark.parametrize("can_trace", [True, slow(False)])
def test_saved_file_stands_alone_with_its_metadata_and_no_path(can_trace, tmp_path, monkeypatch):
    def unsupported(*_):
        raise RuntimeError("an operator that the tracer does not know")

    if not can_trace:
        monkeypatch.setattr(onnx_export, "_trace", unsupported)
    model = Pruner(tiny_vit(), drop_dead_tokens=True).prune(Plan((0, 3), (1, 3)))
    RUNTIME.build(model, SHAPE, traceable=True).save(tmp_path / "model.onnx", {"note": "猫"})
    assert_same_at_any_batch_size(RUNTIME.open(tmp_path, None), model)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert RUNTIME.session(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map == {"note": "猫"}
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()


def test_model_past_the_inline_limit_keeps_its_weights_in_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr("vitprune.runtimes.onnx.MOST_INLINE_BYTES", 1000)
    engine = RUNTIME.build(tiny_vit(), SHAPE, traceable=True)
    engine.save(tmp_path / "model.onnx", {})
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == engine.size_bytes
    assert (tmp_path / "model.onnx.data").exists()
    assert_same_at_any_batch_size(RUNTIME.open(tmp_path, None), tiny_vit())


def test_dynamic_int8_gives_what_onnxruntimes_own_quantizer_gives(tmp_path):
    engine, images = RUNTIME.build(tiny_vit(), SHAPE, traceable=True), random_images(5)
    engine.save(tmp_path / "float.onnx", {})
    options = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}
    quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", ["MatMul"], **options)
    expected = OnnxEngine(RUNTIME, tmp_path / "int8.onnx")(images)
    error = (engine(images) - expected).abs().max()
    assert (engine.quantize(INT8, None)(images) - expected).abs().max() < 0.01 * error


def test_int8_weights_have_seven_bits_so_that_no_cpu_saturates(tmp_path):
    RUNTIME.build(tiny_vit(), SHAPE, traceable=True).quantize(INT8, None).save(tmp_path / "model.onnx", {})
    weights = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    greatest = [np.abs(each.astype(int)).max() for each in weights if each.dtype == np.int8]
    # AVX2 adds two products of a byte and a weight in 16 bits.
    assert len(greatest) == 4 * 4 + 1
    assert all(2**14 < 2 * 255 * each < 2**15 for each in greatest)
