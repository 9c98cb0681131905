"""onnxruntime, in float or with quantized layers."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime
import torch
from onnx import ModelProto
from torch import Tensor, nn

from vitprune.core.card import ONNX
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Plan, Precision
from vitprune.core.profile import Deployment
from vitprune.core.storage import atomic_path
from vitprune.runtimes.base import Engine, Kernel, Runtime
from vitprune.runtimes.onnx_export import INPUT, MOST_INLINE_BYTES, export
from vitprune.runtimes.onnx_kernels import profile_kernels
from vitprune.runtimes.onnx_quantization import quantized

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# The low precisions with a real kernel, by operator. CPUs only emulate 16-bit floats.
CPU_KERNELS: dict[str, tuple[Precision, ...]] = {"Conv": ("int8",), "MatMul": ("int8", "int4")}
CUDA_KERNELS: dict[str, tuple[Precision, ...]] = {"Conv": ("float16",), "MatMul": ("int4", "float16")}
ERRORS_ONLY = 3
CALIBRATION_BATCH = 8


class OnnxRuntime(Runtime):
    file = ONNX
    exports = True

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        device = deployment.device
        if device == "mps":
            raise InputError(
                "--runtime onnx cannot run on --device mps. Use --device cpu, or --runtime torch."
            )
        if device != "cpu" and CUDA not in onnxruntime.get_available_providers():
            raise InputError(
                f"--runtime onnx on --device {device} needs onnxruntime-gpu in place of onnxruntime. "
                "Install that, or use --runtime torch."
            )
        self.kernels = CPU_KERNELS if device == "cpu" else CUDA_KERNELS
        self.linear_precisions = self.kernels["MatMul"]

    def build(self, model: nn.Module, input_shape: tuple[int, ...], traceable: bool = False) -> Engine:
        return OnnxEngine(self, export(model, input_shape, traceable))

    def open(self, folder: Path, load_model: Callable[[], nn.Module]) -> Engine:
        return OnnxEngine(self, folder / ONNX)

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[float]:
        return profile_kernels(kernels, self.session)

    def session(self, source: Path | bytes, profile: Path | None = None) -> onnxruntime.InferenceSession:
        """An inference session. With `profile`, the time of each kernel goes to a file of that prefix."""
        deployment, options = self.deployment, onnxruntime.SessionOptions()
        options.enable_profiling = bool(profile)
        options.profile_file_prefix = str(profile)
        options.intra_op_num_threads = deployment.threads
        options.log_severity_level = ERRORS_ONLY
        # Threads that spin on after one model's call would slow the next model in a side-by-side timing.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # The provider would use TF32 unasked, and the deployment states whether it is used.
        cuda = {
            "device_id": torch.device(deployment.device).index or 0,
            "use_tf32": int(bool(deployment.tf32)),
        }
        providers = [CPU] if deployment.device == "cpu" else [(CUDA, cuda), CPU]
        try:
            session = onnxruntime.InferenceSession(source, options, providers)
        # onnxruntime's errors share no narrower base class.
        except Exception as error:
            name = source if isinstance(source, Path) else "the exported model"
            raise InputError(f"onnxruntime cannot open {name}: {first_line(error)}.") from error
        if deployment.device != "cpu" and CUDA not in session.get_providers():
            raise InputError("onnxruntime's CUDA provider did not start. Check the CUDA and cuDNN libraries.")
        return session


class OnnxEngine(Engine):
    """An ONNX file. A graph in memory is written to a temporary one, which lasts as long as the engine."""

    def __init__(self, runtime: OnnxRuntime, source: ModelProto | Path) -> None:
        self._runtime = runtime
        self._scratch = TemporaryDirectory()
        self._path = source if isinstance(source, Path) else Path(self._scratch.name, ONNX)
        if isinstance(source, ModelProto):
            is_large = sum(len(each.raw_data) for each in source.graph.initializer) > MOST_INLINE_BYTES
            onnx.save(source, self._path, save_as_external_data=is_large, location=f"{ONNX}.data")

    def __call__(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {INPUT: images.cpu().numpy()})[0])

    @property
    def size_bytes(self) -> int:
        return sum(each.stat().st_size for each in self._path.parent.glob(f"{ONNX}*"))

    def save(self, path: Path, metadata: Mapping[str, str]) -> None:
        graph = onnx.load(self._path, load_external_data=False)
        onnx.helper.set_model_props(graph, dict(metadata))
        with atomic_path(path) as scratch:
            onnx.save(graph, scratch)
            for weights in self._path.parent.glob(f"{ONNX}.data"):
                shutil.copy(weights, scratch.parent)

    def precisions(self) -> dict[str, tuple[Precision, ...]]:
        operators = _weighted_operators(onnx.load(self._path, load_external_data=False))
        return {name: self._runtime.kernels[operator] for name, operator in operators.items()}

    def quantize(self, plan: Plan, calibration: Callable[[], Tensor]) -> Engine:
        if not plan.is_quantized:
            return self
        graph = onnx.load(self._path)
        operators, precisions = _weighted_operators(graph), plan.precisions or {}
        if plan.linear_precision:
            precisions = {name: plan.linear_precision for name in operators if operators[name] == "MatMul"}
        for name, precision in precisions.items():
            if precision not in (offered := self._runtime.kernels.get(operators.get(name, ""), ())):
                raise InputError(
                    f"onnxruntime has no {precision} kernel for the layer {name} on this device. "
                    f"In the plan, give it {' or '.join(('float32', *offered))}."
                )

        def feeds() -> list[dict]:
            return [{INPUT: batch.numpy()} for batch in calibration().cpu().split(CALIBRATION_BATCH)]

        return OnnxEngine(self._runtime, quantized(graph, precisions, feeds))

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return self._runtime.session(self._path)


def _weighted_operators(graph: ModelProto) -> dict[str, str]:
    """The operator of each convolution and linear layer, by the name of its node."""
    ranks = {each.name: len(each.dims) for each in graph.graph.initializer}
    return {
        node.name: node.op_type
        for node in graph.graph.node
        if (node.op_type == "Conv" and node.input[1] in ranks)
        or (node.op_type == "MatMul" and ranks.get(node.input[1]) == 2)
    }
