"""Export and quantization, against PyTorch and against onnxruntime's own quantizer."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic

from tests.helpers import FAMILIES, ROOT, random_images, slow, tiny_model, tiny_vit
from tests.joint_models import tiny_resnet
from vitprune import Plan
from vitprune.core.deployment import Deployment
from vitprune.pruning.families.backbone import Backbone
from vitprune.pruning.pruner import Pruner
from vitprune.runtimes import onnx_export
from vitprune.runtimes.base import Kernel
from vitprune.runtimes.onnx import OnnxEngine, OnnxRuntime
from vitprune.runtimes.onnx_attention import one_transpose
from vitprune.runtimes.onnx_folding import fold_layer_scales, fold_norms
from vitprune.runtimes.onnx_kernels import clock_kernels
from vitprune.runtimes.onnx_quantization import quantized
from vitprune.runtimes.openvino import OpenVinoRuntime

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


@pytest.mark.parametrize("has_tracer", [True, slow(False)])
def test_saved_file_stands_alone_with_its_metadata_and_no_path(has_tracer, tmp_path, monkeypatch):
    if not has_tracer:
        monkeypatch.delattr(torch._C, "_jit_set_onnx_log_enabled")
    model = Pruner(tiny_vit(), drop_dead_tokens=True).prune(Plan((0, 3), (1, 3)))
    RUNTIME.build(model, SHAPE, traceable=True).save(tmp_path / "model.onnx", {"note": "猫"})
    assert_same_at_any_batch_size(RUNTIME.open(tmp_path, None), model)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    assert RUNTIME.session(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map == {"note": "猫"}
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    assert {each.domain: each.version for each in onnx.load(tmp_path / "model.onnx").opset_import}[""] == 20


def test_model_past_the_inline_limit_keeps_its_weights_in_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr("vitprune.runtimes.onnx.MAX_INLINE_BYTES", 1000)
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


@pytest.mark.parametrize(
    "plan",
    [Plan((0,), (1,), image_size=12), Plan(merge=(0, 3)), Plan(merge=(0, 3, 2), merge_kind="ward")],
    ids=str,
)
def test_fused_attention_computes_what_the_plain_graph_does(plan, tmp_path):
    model = Pruner(tiny_vit(), drop_dead_tokens=True).prune(plan)
    plain, fused = (each.build(model, SHAPE, traceable=True) for each in (RUNTIME, RUNTIME.tuned()))
    assert_same_at_any_batch_size(fused, model)
    images, int8 = random_images(5), fused.quantize(INT8, None)
    error = (plain.quantize(INT8, None)(images) - plain(images)).abs().max()
    assert (int8(images) - plain.quantize(INT8, None)(images)).abs().max() < error
    int8.save(tmp_path / "model.onnx", {})
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert operators.count("QAttention") == (1 if plan.merge else 2)
    assert operators.count("MultiHeadAttention") == (2 if plan.merge else 0)
    assert not any("forward" in vars(each) for each in model.modules())


@torch.no_grad()
def test_one_float16_layer_rounds_no_other(tmp_path):
    """The last layer tells two values apart that float16 cannot."""
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
    for layer, bias in zip(model, (0, 4096, -4096), strict=True):
        layer.weight.fill_(1), layer.bias.fill_(bias)
    graph = onnx_export.export(Pruner(model).dense, (1,), traceable=True)
    engine = OnnxEngine(RUNTIME, quantized(graph, {"0": "float16"}, None))
    assert engine(torch.tensor([[0.5], [0.5001]])).flatten().tolist() == [0.5, 0.5]
    assert onnx.TensorProto.FLOAT16 in {
        each.data_type for each in quantized(graph, {"0": "float16"}, None).graph.initializer
    }


def test_kernels_timed_by_the_clock_share_each_call_among_their_copies():
    def timer_of(graph, feed):
        outputs = RUNTIME.session(graph.SerializeToString()).run(None, feed)
        return lambda: 1e-3 * sum(each.size for each in outputs)

    kernels = [
        Kernel((1, 5, 8), (6, 8), "float16"),
        Kernel((1, 2, 4, 4), (3, 2, 1, 1), "float32", (1, 1), (0, 0), (1, 1)),
    ]
    assert clock_kernels(kernels, timer_of) == pytest.approx([5 * 6, 3 * 16])


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_folding_scales_and_norms_keeps_every_familys_outputs(family):
    model, side = tiny_model(family), FAMILIES[family][1]["img_size"]
    graph = onnx_export.export(model, (3, side, side), True, one_transpose)
    fold_layer_scales(graph)
    fold_norms(graph)
    assert_same_at_any_batch_size(OnnxEngine(RUNTIME, graph), model, side)


def test_folding_leaves_no_layer_scale_and_no_shift_in_a_block():
    graph = onnx_export.export(tiny_model("dinov2"), SHAPE, True, one_transpose)
    assert sum(".gamma" in each.name for each in graph.graph.initializer) == 4
    fold_layer_scales(graph)
    fold_norms(graph)
    assert not [each.name for each in graph.graph.initializer if re.search(r"gamma$|norm[12]\.", each.name)]


@pytest.mark.parametrize(
    "plan", [Plan((0,), (1,), image_size=12), Plan(merge=(3, 2), merge_kind="ward")], ids=str
)
def test_tuned_openvino_computes_what_the_model_does(plan):
    model = Pruner(tiny_vit(), drop_dead_tokens=True).prune(plan)
    engine = OpenVinoRuntime(Deployment("cpu", "openvino", 1, 1)).tuned().build(model, SHAPE, traceable=True)
    assert_same_at_any_batch_size(engine, model)


@pytest.mark.parametrize("make", [tiny_vit, slow(tiny_resnet)])
def test_plain_int8_has_seven_bits_too(make, tmp_path):
    engine = RUNTIME.build(Pruner(make()).dense, SHAPE, traceable=True)
    engine.plain_int8(lambda: random_images(8)).save(tmp_path / "model.onnx", {})
    weights = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "model.onnx").graph.initializer)
    assert max(np.abs(each.astype(int)).max() for each in weights if each.dtype == np.int8) == 64


ON_AVX2 = """
import sys
import numpy as np
sys.modules["openvino_telemetry"] = None
import openvino
for file in sys.argv[1:]:
    model = openvino.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    print(model(np.ones(model.input().shape, np.float32))[0].mean())
"""


@pytest.mark.filterwarnings("error::FutureWarning")
@torch.no_grad()
def test_openvinos_int8_does_not_saturate_on_a_cpu_without_vnni(tmp_path):
    """Equal weights on equal inputs give the greatest sums of two products that there can be."""
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 32, 1), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 1))
    for layer, gain in zip(model[::2], (2, 0.5), strict=True):
        layer.weight.fill_(gain / 32), layer.bias.zero_()
    engine = OpenVinoRuntime(Deployment("cpu", "openvino", 1, 1)).build(Pruner(model).dense, (32, 4, 4))
    images, files = torch.ones(4, 32, 4, 4), [tmp_path / "plain.xml", tmp_path / "tuned.xml"]
    engine.plain_int8(lambda: images).save(files[0], {})
    engine.quantize(Plan(precisions={"0": "int8", "2": "int8"}), lambda: images).save(files[1], {})
    without_vnni = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = subprocess.check_output([sys.executable, "-c", ON_AVX2, *files], env=without_vnni)
    assert list(map(float, printed.split())) == pytest.approx([1, 1], abs=0.03)
