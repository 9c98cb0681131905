"""What can be checked of the accelerators' path without one."""

import warnings
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch

from vitprune import InputError
from vitprune.core.config import Config
from vitprune.pruning.micro_batches import MicroBatches
from vitprune.runtimes import onnx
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
