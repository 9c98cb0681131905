"""onnxruntime, in float or with quantized layers."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import onnx
import onnxruntime
import torch
from onnx import ModelProto
from torch import Tensor, nn

from vitprune.core.card import ONNX, ModelCard
from vitprune.core.deployment import Deployment
from vitprune.core.errors import InputError, first_line
from vitprune.core.plan import Plan, Precision
from vitprune.core.scratch import ScratchFolder, utf8_path, writing_scratch
from vitprune.core.storage import atomic_path
from vitprune.runtimes.base import Engine, Kernel, Runtime
from vitprune.runtimes.onnx_attention import fused_operator
from vitprune.runtimes.onnx_export import INPUT, MAX_INLINE_BYTES, export, quiet, weighted_operators
from vitprune.runtimes.onnx_fallback import with_fallback
from vitprune.runtimes.onnx_folding import fold_layer_scales
from vitprune.runtimes.onnx_kernels import clock_kernels, profile_kernels
from vitprune.runtimes.onnx_preprocessing import with_preprocessing
from vitprune.runtimes.onnx_quantization import Feed, plain_int8, quantized, to_float16
from vitprune.runtimes.timing import Timer, wall_clock

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Kernels = Mapping[str, tuple[Precision, ...]]
# The low precisions with a real kernel, by operator. CPUs only emulate 16-bit floats.
CPU_KERNELS: Kernels = {"Conv": ("int8",), "MatMul": ("int8", "int4")}
CUDA_KERNELS: Kernels = {"Conv": ("float16",), "MatMul": ("int4", "float16")}
ERRORS_ONLY = 3
CALIBRATION_BATCH = 8


class OnnxRuntime(Runtime):
    """Runs ONNX files on onnxruntime.

    Args:
        kernels: The low precisions on offer, if not all that the device has.
        is_tuned: Whether attention is one fused operator, and LayerScale is folded into the weights.
    """

    file = ONNX
    exports = True

    def __init__(
        self, deployment: Deployment, kernels: Kernels | None = None, is_tuned: bool = False
    ) -> None:
        super().__init__(deployment)
        device = deployment.device
        if device == "mps":
            raise InputError(
                "--runtime onnx cannot run on --device mps. Use --device cpu, or --runtime torch."
            )
        if device != "cpu" and CUDA not in onnxruntime.get_available_providers():
            raise InputError(
                f"--runtime onnx on --device {device} needs onnxruntime-gpu in place of onnxruntime. "
                "Run: pip uninstall -y onnxruntime && pip install onnxruntime-gpu"
            )
        if deployment.dtype not in (None, self.half_precision):
            raise InputError(
                f"onnxruntime has no {deployment.dtype} kernels on --device {device}. "
                "Choose another --dtype or --runtime."
            )
        offered = CPU_KERNELS if device == "cpu" else CUDA_KERNELS
        # In a 16-bit deployment, every layer is in float16 already.
        self.kernels = dict.fromkeys(offered, ()) if deployment.dtype else kernels or offered
        self.linear_precisions = self.kernels["MatMul"]
        self._is_tuned = is_tuned

    @property
    def half_precision(self) -> Literal["float16"] | None:
        return None if self.deployment.device == "cpu" else "float16"

    def tuned(self) -> Runtime:
        return (
            OnnxRuntime(self.deployment, self.kernels, is_tuned=True)
            if self.deployment.device == "cpu"
            else self
        )

    def build(self, model: nn.Module, input_shape: tuple[int, ...], traceable: bool = False) -> Engine:
        graph = export(model, input_shape, traceable, fused_operator if self._is_tuned else None)
        if self._is_tuned:
            fold_layer_scales(graph)
        if self.deployment.dtype:
            with quiet():
                graph = to_float16(graph, {node.name for node in graph.graph.node})
        return OnnxEngine(self, graph)

    def open(self, folder: Path, load_model: Callable[[], nn.Module]) -> Engine:
        if self.deployment.device != "cpu":
            nodes = onnx.load(folder / ONNX, load_external_data=False).graph.node
            if any("Quantize" in node.op_type for node in nodes):
                raise InputError(
                    f"{folder / ONNX} has int8 layers, which onnxruntime would run on the CPU even under "
                    f"--device {self.deployment.device}. Give --device cpu, or "
                    "--runtime torch for the float model."
                )
        return OnnxEngine(self, folder / ONNX)

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[float]:
        if self.deployment.device == "cpu":
            return profile_kernels(kernels, self.session)
        return clock_kernels(
            kernels, lambda graph, feed: self.timer(self.session(graph.SerializeToString()), feed)
        )

    def timer(self, session: onnxruntime.InferenceSession, feed: Feed) -> Timer:
        """With I/O binding, the inputs and the outputs stay on the device, as they do in PyTorch."""
        device, binding = torch.device(self.deployment.device), session.io_binding()
        place = device.type, device.index or 0
        values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(each, *place) for name, each in feed.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            binding.bind_output(output.name, *place)

        def call(_inputs: object = values) -> None:
            with _torchs_memory_errors():
                session.run_with_iobinding(binding)
                binding.synchronize_outputs()

        return wall_clock(call)

    def session(self, source: Path | bytes, profile: Path | None = None) -> onnxruntime.InferenceSession:
        """An inference session. With `profile`, the time of each kernel goes to a file of that prefix."""
        deployment, options = self.deployment, onnxruntime.SessionOptions()
        options.enable_profiling = bool(profile)
        options.profile_file_prefix = str(profile)
        options.intra_op_num_threads = deployment.threads
        options.log_severity_level = ERRORS_ONLY
        # The provider would use TF32 unasked, and the deployment states whether it is used.
        cuda = {
            "device_id": torch.device(deployment.device).index or 0,
            "use_tf32": int(bool(deployment.tf32)),
        }
        providers = [CPU] if deployment.device == "cpu" else [(CUDA, cuda), CPU]
        try:
            with utf8_path(source) if isinstance(source, Path) else nullcontext(source) as opened:
                session = onnxruntime.InferenceSession(opened, options, providers, enable_fallback=False)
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
        self._scratch = ScratchFolder()
        self._path = source if isinstance(source, Path) else Path(self._scratch.name, ONNX)
        if isinstance(source, ModelProto):
            branches = (each.g for node in source.graph.node for each in node.attribute)
            weights = (each for graph in (source.graph, *branches) for each in graph.initializer)
            is_large = sum(len(each.raw_data) for each in weights) > MAX_INLINE_BYTES
            with writing_scratch():
                onnx.save(source, self._path, save_as_external_data=is_large, location=f"{ONNX}.data")

    def __call__(self, images: Tensor) -> Tensor:
        with _torchs_memory_errors():
            return torch.from_numpy(self._session.run(None, {self._input: images.cpu().numpy()})[0])

    def timer(self, images: Tensor) -> Timer:
        return self._runtime.timer(self._session, {self._input: images.cpu().contiguous().numpy()})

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
        operators = weighted_operators(onnx.load(self._path, load_external_data=False))
        return {name: self._runtime.kernels[operator] for name, operator in operators.items()}

    def plain_int8(self, calibration: Callable[[], Tensor]) -> Engine | None:
        if "int8" not in self._runtime.linear_precisions:
            return None
        return OnnxEngine(self._runtime, plain_int8(onnx.load(self._path), partial(_feeds, calibration)))

    def quantize(self, plan: Plan, calibration: Callable[[], Tensor]) -> Engine:
        if not plan.is_quantized:
            return self
        graph = onnx.load(self._path)
        precisions = layer_precisions(weighted_operators(graph), plan, self._runtime.kernels)
        return OnnxEngine(self._runtime, quantized(graph, precisions, partial(_feeds, calibration)))

    def with_fallback(self, large: Engine, threshold: float, outputs: int) -> Engine:
        assert isinstance(large, OnnxEngine)
        return OnnxEngine(
            self._runtime, with_fallback(onnx.load(self._path), onnx.load(large._path), threshold, outputs)
        )

    def with_preprocessing(self, card: ModelCard) -> Engine:
        with utf8_path(self._path) as opened:
            graph = with_preprocessing(onnx.load(opened), card.preprocessing, card.floors_crop)
        return OnnxEngine(self._runtime, graph)

    @cached_property
    def _input(self) -> str:
        return self._session.get_inputs()[0].name

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        return self._runtime.session(self._path)


def layer_precisions(operators: Mapping[str, str], plan: Plan, kernels: Kernels) -> dict[str, Precision]:
    """The precision of each quantized layer. One that has no kernel is an error."""
    asked = {
        name: plan.precision_of(name, operators.get(name) == "Conv")
        for name in (*operators, *(plan.precisions or ()))
    }
    precisions: dict[str, Precision] = {name: each for name, each in asked.items() if each != "float32"}
    for name, precision in precisions.items():
        if precision not in (offered := kernels.get(operators.get(name, ""), ())):
            raise InputError(
                f"This runtime has no {precision} kernel for the layer {name} on this device. "
                f"In the plan, give it {' or '.join(('float32', *offered))}."
            )
    return precisions


def _feeds(calibration: Callable[[], Tensor]) -> list[Feed]:
    return [{INPUT: batch.numpy()} for batch in calibration().cpu().split(CALIBRATION_BATCH)]


@contextmanager
def _torchs_memory_errors() -> Iterator[None]:
    """onnxruntime's are no `RuntimeError`, so batches would not shrink for them."""
    try:
        yield
    except Exception as error:
        if "Failed to allocate memory" not in str(error) and "out of memory" not in str(error):
            raise
        raise torch.OutOfMemoryError(first_line(error)) from error
