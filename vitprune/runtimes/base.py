"""The interfaces of a runtime and of the engines that it builds."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.plan import Plan, Precision
from vitprune.core.profile import Deployment
from vitprune.runtimes import RUNTIMES
from vitprune.runtimes.devices import check_device, uses_tf32
from vitprune.runtimes.timing import Timer, wall_clock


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

    def quantize(self, plan: Plan, calibration: Callable[[], Tensor]) -> "Engine":
        """The engine at the plan's precisions. `calibration` gives the images for static ranges."""
        return self


class Runtime(ABC):
    """An inference library on one device. The constructor refuses a device that it cannot use.

    Attributes:
        file: The file in a run's folder that it executes.
        exports: Whether an engine holds its own copy of the weights, and takes seconds to build.
        linear_precisions: The low precisions that it has kernels for in linear layers.
    """

    file: ClassVar[str]
    exports: ClassVar[bool] = False

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.linear_precisions: tuple[Precision, ...] = ()

    @abstractmethod
    def build(self, model: nn.Module, input_shape: tuple[int, ...], traceable: bool = False) -> Engine:
        """A float engine. `traceable` promises that the model has no control flow that depends on data."""

    @abstractmethod
    def open(self, folder: Path, load_model: Callable[[], nn.Module]) -> Engine:
        """The engine of a run's `file`."""

    @abstractmethod
    def time_kernels(self, kernels: Sequence[Kernel]) -> list[float]:
        """The median milliseconds of each."""


def open_runtime(config: Config) -> Runtime:
    if config.runtime not in RUNTIMES:
        raise InputError(f"--runtime is one of {', '.join(RUNTIMES)}, not {config.runtime}.")
    check_device(config.device)
    threads = config.num_threads or torch.get_num_threads()
    deployment = Deployment(
        config.device, config.runtime, config.batch_size, threads, uses_tf32(config.device)
    )
    return pkgutil.resolve_name(RUNTIMES[config.runtime])(deployment)
