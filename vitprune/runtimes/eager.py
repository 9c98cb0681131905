"""Eager PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from vitprune.core.card import WEIGHTS
from vitprune.core.copying import copy_module
from vitprune.core.deployment import Deployment
from vitprune.core.storage import atomic_path
from vitprune.runtimes.base import KERNEL_PASSES, WARM_UP_PASSES, Engine, Kernel, Runtime
from vitprune.runtimes.devices import half_precision, on_device, synchronize
from vitprune.runtimes.timing import Timer, device_timer, graph_timer


class TorchEngine(Engine):
    """A module. With a 16-bit `dtype`, a copy of it runs, and the file still has the float32 weights."""

    def __init__(self, model: nn.Module, dtype: str | None = None, as_graph: bool = False) -> None:
        self.model, self._as_graph = model, as_graph
        self._dtype = getattr(torch, dtype or "float32")
        self._running = copy_module(model).to(self._dtype) if dtype else model
        self._device = next(model.parameters()).device

    def __call__(self, images: Tensor) -> Tensor:
        outputs = self._launch(images)
        synchronize(self._device)
        return outputs.float()

    @property
    def size_bytes(self) -> int:
        return len(self.serialise())

    def save(self, path: Path, metadata: Mapping[str, str]) -> None:
        with atomic_path(path) as scratch:
            scratch.write_bytes(self.serialise())

    def serialise(self) -> bytes:
        return save({name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()})

    def timer(self, images: Tensor) -> Timer:
        launch = partial(self._launch, images.to(self._device, self._dtype))
        return (graph_timer if self._as_graph else device_timer)(launch, self._device)

    @torch.inference_mode()
    def _launch(self, images: Tensor) -> Tensor:
        return self._running(images.to(self._device, self._dtype))


class TorchRuntime(Runtime):
    """Runs modules as they are. With `as_graph`, they are timed as replays of CUDA graphs."""

    file = WEIGHTS

    def __init__(self, deployment: Deployment, as_graph: bool = False) -> None:
        super().__init__(deployment)
        self._as_graph = as_graph

    @property
    def half_precision(self) -> Literal["bfloat16", "float16"] | None:
        return half_precision(self.deployment.device)

    def build(self, model: nn.Module, input_shape: tuple[int, ...], traceable: bool = False) -> Engine:
        return TorchEngine(on_device(model, self.deployment.device), self.deployment.dtype, self._as_graph)

    def open(self, folder: Path, load_model: Callable[[], nn.Module]) -> Engine:
        return self.build(load_model(), ())

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[float]:
        timers = list(map(self._kernel_timer, kernels))
        seconds = [[timer() for timer in timers] for _ in range(WARM_UP_PASSES + KERNEL_PASSES)]
        return (1000 * np.median(seconds[WARM_UP_PASSES:], axis=0)).tolist()

    def _kernel_timer(self, kernel: Kernel) -> Timer:
        device = torch.device(self.deployment.device)
        dtype = getattr(torch, self.deployment.dtype or "float32")
        inputs, weight = (
            torch.ones(shape, device=device, dtype=dtype) for shape in (kernel.inputs, kernel.weight)
        )
        timer = graph_timer if self._as_graph else device_timer
        if not kernel.strides:
            return timer(partial(functional.linear, inputs, weight), device)
        convolve = getattr(functional, f"conv{len(kernel.strides)}d")
        geometry = (kernel.strides, kernel.pads, kernel.dilations, kernel.inputs[1] // kernel.weight[1])
        return timer(partial(convolve, inputs, weight, None, *geometry), device)
