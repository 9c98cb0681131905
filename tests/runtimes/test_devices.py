"""What can be checked of the accelerators' path without one."""

import warnings
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch

from tests.helpers import random_images, tiny_vit
from vitprune import InputError, Plan
from vitprune.core.config import Config
from vitprune.core.deployment import Deployment
from vitprune.pruning import batches
from vitprune.pruning.micro_batches import MicroBatches
from vitprune.runtimes import compiled, devices, eager, onnx
from vitprune.runtimes.base import open_runtime


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [onnx.CUDA, onnx.CPU])


@pytest.mark.parametrize(("precision", "stated"), [("tf32", "TF32 on"), ("ieee", "TF32 off")])
def test_a_cuda_deployment_states_tf32(two_gpus, precision, stated):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        assert stated in str(open_runtime(Config(device="cuda")).deployment)
        assert "TF32" not in str(open_runtime(Config()).deployment)
    finally:
        matmul.fp32_precision = before


def test_onnx_on_cuda_needs_its_provider(two_gpus, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [onnx.CPU])
    with pytest.raises(InputError, match="onnxruntime-gpu"):
        open_runtime(Config(device="cuda", runtime="onnx"))


def test_a_session_that_falls_back_to_the_cpu_is_refused(two_gpus, monkeypatch):
    asked = []

    def session(path, options, wanted, enable_fallback):
        assert not enable_fallback
        asked.extend(wanted)
        return SimpleNamespace(get_providers=lambda: [onnx.CPU])

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    with pytest.raises(InputError, match="did not start"):
        open_runtime(Config(device="cuda:1", runtime="onnx")).session(b"")
    assert asked[0] == (onnx.CUDA, {"device_id": 1, "use_tf32": 0})


def test_an_old_driver_is_named(two_gpus, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_available", lambda: warnings.warn("The driver is too old.", stacklevel=1)
    )
    with pytest.raises(InputError, match=r"The driver is too old.*update the driver"):
        open_runtime(Config(device="cuda"))


def test_onnxruntimes_lack_of_memory_shrinks_the_batch():
    def run(_, feed):
        if len(feed["images"]) > 2:
            raise Exception("[ONNXRuntimeError] : 1 : FAIL : Failed to allocate memory for requested buffer")
        return [feed["images"]]

    engine = onnx.OnnxEngine(None, Path("model.onnx"))
    vars(engine).update(_session=SimpleNamespace(run=run), _input="images")
    assert [len(each) for each in MicroBatches().apply(engine, torch.zeros(5))] == [2, 2, 1]


@pytest.mark.parametrize(
    ("asked", "deployed", "has_gpu", "chosen"),
    [
        (None, "cpu", True, "cuda"),
        (None, "cpu", False, "cpu"),
        (None, "cuda:1", True, "cuda:1"),
        ("cpu", "cuda", True, "cpu"),
    ],
)
def test_training_takes_the_best_device_unless_one_is_asked_for(
    monkeypatch, asked, deployed, has_gpu, chosen
):
    monkeypatch.setattr(devices, "has_working_gpus", lambda: has_gpu)
    assert devices.training_device(asked, deployed) == chosen


def test_an_absent_train_device_is_refused_by_its_flag():
    with pytest.raises(InputError, match="--train-device cuda:99 is absent"):
        open_runtime(Config(train_device="cuda:99"))


def test_convolutions_use_no_tf32_in_a_run_and_get_it_back():
    with devices.deployed_as(open_runtime(Config()).deployment):
        assert torch.backends.cudnn.conv.fp32_precision != "tf32"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32


def test_an_int8_file_is_not_timed_as_if_on_a_gpu(two_gpus, tmp_path):
    engine = open_runtime(Config(runtime="onnx")).build(tiny_vit(depth=1), (3, 16, 16), traceable=True)
    on_gpu = open_runtime(Config(device="cuda", runtime="onnx"))
    engine.save(tmp_path / "model.onnx", {})
    assert on_gpu.open(tmp_path, None).size_bytes
    engine.quantize(Plan(linear_precision="int8"), None).save(tmp_path / "model.onnx", {})
    with pytest.raises(InputError, match="would run on the CPU"):
        on_gpu.open(tmp_path, None)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_plans_for_the_compiler_are_timed_as_cuda_graphs_on_a_gpu(monkeypatch, device):
    monkeypatch.setattr(compiled, "find_spec", lambda _: True)
    monkeypatch.setattr(compiled.shutil, "which", lambda _: True)
    monkeypatch.setattr(eager, "on_device", lambda model, _: model)
    monkeypatch.setattr(eager, "graph_timer", lambda *_: "replayed")
    proxy = compiled.CompiledRuntime(Deployment(device, "compile", 1, 1)).proxy
    timer = proxy.build(tiny_vit(depth=1), ()).timer(random_images(1))
    assert (timer == "replayed") == (device == "cuda")


@pytest.mark.parametrize(("deployed", "has_readers"), [("cuda", True), ("cpu", False)])
def test_an_engine_on_a_gpu_gets_readers_though_its_images_go_to_the_cpu(monkeypatch, deployed, has_readers):
    monkeypatch.setattr(batches.sys, "platform", "linux")
    with batches.reader_count(None, deployed):
        assert bool(batches.readers(torch.device("cpu"), 10_000)) == has_readers
