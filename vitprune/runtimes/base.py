"""The interfaces of a runtime and of the engines that it builds."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from vitprune.core.card import ModelCard
from vitprune.core.config import AUTO, Config
from vitprune.core.deployment import Deployment
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan, Precision
from vitprune.runtimes import RUNTIMES
from vitprune.runtimes.devices import check_device, default_threads, uses_tf32
from vitprune.runtimes.timing import Timer, wall_clock

# How often `Runtime.time_kernels` runs through its kernels, and how often before that.
KERNEL_PASSES, WARM_UP_PASSES = 15, 2


@dataclass(frozen=True)
class Kernel:
    """A linear layer, or a convolution if it has `strides`. Shapes are as in PyTorch."""

    inputs: tuple[int, ...]
    weight: tuple[int, ...]
    precision: Precision
    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()


class Engine(ABC):
    """A model in the form that a runtime executes."""

    @abstractmethod
    def __call__(self, images: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def size_bytes(self) -> int:
        """The size of the file that `save` writes."""

    @abstractmethod
    def save(self, path: Path, metadata: Mapping[str, str]) -> None:
        """Writes the file, with `metadata` where its format stores any."""

    def timer(self, images: Tensor) -> Timer:
        return wall_clock(lambda: self(images))

    def precisions(self) -> dict[str, tuple[Precision, ...]]:
        """The low precisions that each layer has a kernel for, by its name in the dense model."""
        return {}

    def plain_int8(self, calibration: Callable[[], Tensor]) -> "Engine | None":
        """The engine as its runtime's own quantizer gives it with default settings, if there is one."""
        return None

    def quantize(self, plan: Plan, calibration: Callable[[], Tensor]) -> "Engine":
        """The engine at the plan's precisions. `calibration` gives the images for static ranges."""
        return self

    def with_fallback(self, large: "Engine", threshold: float, outputs: int) -> "Engine":
        """Returns one engine that gives an image to the `large` one if its margin is below the threshold."""
        raise InputError("--fallback needs --runtime onnx or openvino.")

    def with_preprocessing(self, card: ModelCard) -> "Engine":
        """Returns an engine that takes decoded images, as uint8 of shape (batch, height, width, channels)."""
        raise InputError("--with-preprocessing needs --format onnx or openvino.")


class Runtime(ABC):
    """An inference library on one device. The constructor refuses a deployment that it cannot run.

    Attributes:
        file: The file in a run's folder that it executes.
        exports: Whether an engine holds its own copy of the weights, and takes seconds to build.
        builds_slowly: Whether every engine, even a float one, takes tens of seconds to build.
        linear_precisions: The low precisions that it has kernels for in linear layers.
    """

    file: ClassVar[str]
    exports: ClassVar[bool] = False
    builds_slowly: ClassVar[bool] = False

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.linear_precisions: tuple[Precision, ...] = ()

    @property
    def proxy(self) -> "Runtime":
        """The runtime that a search profiles and tries its plans on: a quicker one like it, or itself."""
        return self

    @property
    def half_precision(self) -> Literal["bfloat16", "float16"] | None:
        """The 16-bit float that it has real kernels for on this device."""
        return None

    def tuned(self) -> "Runtime":
        """The same runtime with vitprune's graph rewrites, whose files may need that very runtime."""
        return self

    @abstractmethod
    def build(self, model: nn.Module, input_shape: tuple[int, ...], traceable: bool = False) -> Engine:
        """A float engine. `traceable` promises that the model has no control flow that depends on data."""

    @abstractmethod
    def open(self, folder: Path, load_model: Callable[[], nn.Module]) -> Engine:
        """The engine of a run's `file`."""

    @abstractmethod
    def time_kernels(self, kernels: Sequence[Kernel]) -> list[float]:
        """Returns each kernel's median milliseconds. They run one after another, as a model's layers do."""


def open_runtime(config: Config) -> Runtime:
    """The run's runtime. Until the baselines choose one, `auto` is the first that runs, int8 ones first."""
    if config.runtime not in (*RUNTIMES, AUTO):
        raise InputError(f"--runtime is one of {', '.join(RUNTIMES)} and {AUTO}, not {config.runtime}.")
    check_device(config.device)
    check_device(config.train_device or "cpu", "--train-device")
    deployment = Deployment(
        device=config.device,
        runtime=config.runtime,
        batch_size=config.batch_size,
        threads=config.num_threads or default_threads(),
        tf32=uses_tf32(config.device),
        dtype=None if config.dtype == "float32" else config.dtype,
    )
    if config.runtime == AUTO:
        with suppress(InputError):
            return runtime_for(replace(deployment, runtime="onnx")).tuned()
        return runtime_for(replace(deployment, runtime="torch"))
    runtime = runtime_for(deployment)
    return runtime.tuned() if config.measures_baselines or config.may_quantize else runtime


def runtime_for(deployment: Deployment) -> Runtime:
    if deployment.runtime not in RUNTIMES:
        raise InputError(f"This vitprune has no runtime {deployment.runtime}. Give --runtime, or upgrade.")
    return pkgutil.resolve_name(RUNTIMES[deployment.runtime])(deployment)


def in_fixed_batches(run: Callable[[Tensor], Tensor], images: Tensor, size: int) -> Tensor:
    """The outputs of a function that takes only batches of `size`. The last is filled up with repeats."""
    if len(images) == size:
        return run(images)
    return torch.cat([run(part[torch.arange(size) % len(part)])[: len(part)] for part in images.split(size)])
