"""OpenVINO on a CPU, with NNCF's int8. It reads the float ONNX graph."""

import errno
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import onnx
import torch
from torch import Tensor, nn

from vitprune.core.card import ONNX, OPENVINO, ModelCard
from vitprune.core.deployment import PRECISION_HINTS, Deployment
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Plan, Precision
from vitprune.core.scratch import scratch_folder, utf8_path
from vitprune.core.storage import atomic_path
from vitprune.runtimes import openvino_quantization as quantization
from vitprune.runtimes.base import Engine, Kernel, Runtime, in_fixed_batches
from vitprune.runtimes.onnx import Kernels, OnnxRuntime, layer_precisions
from vitprune.runtimes.onnx_attention import one_transpose
from vitprune.runtimes.onnx_export import export, weighted_operators
from vitprune.runtimes.onnx_folding import fold_layer_scales, fold_norms
from vitprune.runtimes.openvino_fallback import with_fallback
from vitprune.runtimes.openvino_imports import import_openvino, shared_core
from vitprune.runtimes.openvino_preprocessing import with_preprocessing

KERNELS: Kernels = {"Conv": ("int8",), "MatMul": ("int8",)}
CAPABILITIES: dict[Any, str] = {"bfloat16": "BF16", "float16": "FP16"}
# The error of int8, over the variance of the outputs, that is not worth SmoothQuant's extra products.
TOLERATED_ERROR = 0.02
CALIBRATION_IMAGES, CHECKED_IMAGES = 128, 16


class OpenVinoRuntime(Runtime):
    """Runs models on OpenVINO. If it `is_tuned`, they are first rewritten so that OpenVINO fuses more."""

    file = OPENVINO
    exports = True

    def __init__(self, deployment: Deployment, is_tuned: bool = False) -> None:
        super().__init__(deployment)
        self._is_tuned = is_tuned
        if deployment.device != "cpu":
            raise InputError(f"--runtime openvino runs on --device cpu, not {deployment.device}.")
        self.core = shared_core(import_openvino())
        self._capabilities = self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if deployment.dtype and CAPABILITIES[deployment.dtype] not in self._capabilities:
            raise InputError(
                f"OpenVINO has no {deployment.dtype} kernels on this CPU. Choose another --dtype."
            )
        self.linear_precisions = KERNELS["MatMul"]

    @property
    def proxy(self) -> Runtime:
        return OnnxRuntime(replace(self.deployment, runtime="onnx", dtype=None), KERNELS, is_tuned=True)

    @property
    def half_precision(self) -> Literal["bfloat16", "float16"] | None:
        return next((dtype for dtype, name in CAPABILITIES.items() if name in self._capabilities), None)

    def tuned(self) -> "OpenVinoRuntime":
        return OpenVinoRuntime(self.deployment, is_tuned=True)

    def build(
        self, model: nn.Module, input_shape: tuple[int, ...], traceable: bool = False
    ) -> "OpenVinoEngine":
        """Builds an engine for the deployment's batch size alone, which is the fastest."""
        graph = export(model, input_shape, traceable, one_transpose if self._is_tuned else None)
        if self._is_tuned:
            fold_layer_scales(graph)
            fold_norms(graph)
        with scratch_folder() as folder:
            onnx.save(graph, path := Path(folder, ONNX), save_as_external_data=True)
            converted = self._read(path, "the exported model")
        converted.reshape([self.deployment.batch_size, *input_shape])
        return OpenVinoEngine(self, converted, weighted_operators(graph))

    def open(self, folder: Path, load_model: Callable[[], nn.Module]) -> Engine:
        with utf8_path(folder / OPENVINO) as opened:
            return OpenVinoEngine(self, self._read(opened, folder / OPENVINO), {})

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[float]:
        return self.proxy.time_kernels(kernels)

    def _read(self, path: Path, name: object) -> Any:
        try:
            # A mapped file could be neither replaced nor deleted.
            return self.core.read_model(path, config={"ENABLE_MMAP": False})
        except RuntimeError as error:
            raise InputError(
                f"OpenVINO cannot open {name}: {_cause(error)}. Choose another --runtime."
            ) from error


class OpenVinoEngine(Engine):
    """An OpenVINO model. `operators` are those of its layers that can still be quantized."""

    def __init__(self, runtime: OpenVinoRuntime, model: Any, operators: Mapping[str, str]) -> None:
        self._runtime, self._model, self._operators = runtime, model, operators
        self._batch_size = model.input().get_partial_shape()[0].get_length()

    def __call__(self, images: Tensor) -> Tensor:
        def run(batch: Tensor) -> Tensor:
            return torch.from_numpy(self._request.infer([batch.contiguous().numpy()], share_inputs=True)[0])

        return in_fixed_batches(run, images.cpu(), self._batch_size)

    @property
    def size_bytes(self) -> int:
        with scratch_folder() as folder:
            self._write(Path(folder, OPENVINO))
            return sum(each.stat().st_size for each in Path(folder).iterdir())

    def save(self, path: Path, metadata: Mapping[str, str]) -> None:
        for key, text in metadata.items():
            self._model.set_rt_info(text, ["vitprune", key])
        with atomic_path(path) as scratch:
            self._write(scratch)

    def precisions(self) -> dict[str, tuple[Precision, ...]]:
        return {name: KERNELS[operator] for name, operator in self._operators.items()}

    def plain_int8(self, calibration: Callable[[], Tensor]) -> Engine:
        is_transformer = list(self._operators.values()).count("MatMul") > len(self._operators) / 2
        return self._of(quantization.plain(self._model, self._batches(calibration()), is_transformer))

    def quantize(self, plan: Plan, calibration: Callable[[], Tensor]) -> Engine:
        """SmoothQuant costs time at every layer, so it is applied only where the error calls for it."""
        if not plan.is_quantized:
            return self
        images, layers = calibration(), layer_precisions(self._operators, plan, KERNELS)
        if plan.linear_precision:
            # They take little time, and no mean over tokens evens out their error.
            pooled = quantization.pooled_layers(self._model)
            layers = {name: each for name, each in layers.items() if name not in pooled} or layers
        batches, expected = self._batches(images), self(images[:CHECKED_IMAGES])

        def error(engine: Engine) -> float:
            return float((engine(images[:CHECKED_IMAGES]) - expected).square().mean())

        engine = self._of(quantization.of_layers(self._model, batches, layers, smooths=False))
        if len(expected) == 1 or error(engine) <= TOLERATED_ERROR * expected.var(dim=0).mean():
            return engine
        return min(
            engine, self._of(quantization.of_layers(self._model, batches, layers, smooths=True)), key=error
        )

    def with_fallback(self, large: Engine, threshold: float, outputs: int) -> Engine:
        assert isinstance(large, OpenVinoEngine)
        return self._of(with_fallback(self._model, large._model, threshold))

    def with_preprocessing(self, card: ModelCard) -> Engine:
        return self._of(with_preprocessing(self._model, card.preprocessing, card.floors_crop))

    def _of(self, model: Any) -> Engine:
        return OpenVinoEngine(self._runtime, model, {})

    def _batches(self, images: Tensor) -> list[Any]:
        count = max(min(len(images), CALIBRATION_IMAGES) // self._batch_size, 1) * self._batch_size
        return [
            each.numpy() for each in images.cpu()[torch.arange(count) % len(images)].split(self._batch_size)
        ]

    def _write(self, path: Path) -> None:
        try:
            import_openvino().save_model(self._model, path, compress_to_fp16=False)
        # OpenVINO does not pass on the system's own error.
        except RuntimeError as error:
            raise OSError(errno.ENOSPC, f"OpenVINO's write failed ({_cause(error)})") from error

    @cached_property
    def _request(self) -> Any:
        deployment = self._runtime.deployment
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": deployment.threads,
            "INFERENCE_PRECISION_HINT": PRECISION_HINTS[deployment.dtype],
        }
        try:
            return self._runtime.core.compile_model(self._model, "CPU", settings).create_infer_request()
        except RuntimeError as error:
            raise InputError(
                f"OpenVINO cannot compile the model: {_cause(error)}. Choose another --runtime."
            ) from error


def _cause(error: RuntimeError) -> str:
    """OpenVINO's messages begin with the places in its own source."""
    lines = [line for line in str(error).splitlines() if line.strip() and "src/" not in line]
    return first_line(RuntimeError("\n".join(lines)))
