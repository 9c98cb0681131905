"""`torch.compile`, with frozen weights, and with CUDA graphs on a GPU."""

import os
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from vitprune.core.deployment import Deployment
from vitprune.core.errors import InputError, first_line
from vitprune.runtimes.base import Engine, Runtime, in_fixed_batches
from vitprune.runtimes.devices import on_device
from vitprune.runtimes.eager import TorchEngine, TorchRuntime
from vitprune.runtimes.onnx_export import quiet

# The program that Inductor calls, and the line that installs it.
COMPILERS = {
    "darwin": ("clang++", "xcode-select --install"),
    "win32": ("cl", "winget install Microsoft.VisualStudio.BuildTools"),
}
USUAL_COMPILER = ("g++", "sudo apt install g++")
# All models of one class count as one function's recompilations, of which Dynamo allows eight.
MAX_COMPILATIONS = 256


class CompiledRuntime(TorchRuntime):
    builds_slowly = True

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(deployment)
        compiler, installer = COMPILERS.get(sys.platform, USUAL_COMPILER)
        if not shutil.which(os.environ.get("CXX", compiler)):
            raise InputError(f"--runtime compile needs a C++ compiler. Run: {installer}")
        if deployment.device.startswith("cuda") and not find_spec("triton"):
            raise InputError("--runtime compile needs Triton on a GPU. Run: pip install triton")

    @property
    def proxy(self) -> Runtime:
        # At a small batch, eager PyTorch on a GPU would time the launches that compiling does away with.
        return TorchRuntime(
            replace(self.deployment, runtime="torch"), self.deployment.device.startswith("cuda")
        )

    def build(self, model: nn.Module, input_shape: tuple[int, ...], traceable: bool = False) -> Engine:
        return CompiledEngine(on_device(model, self.deployment.device), self.deployment)


class CompiledEngine(TorchEngine):
    """A module that is compiled at its first call, for the deployment's batch size alone."""

    def __init__(self, model: nn.Module, deployment: Deployment) -> None:
        super().__init__(model, deployment.dtype)
        options: dict[str, Any] = {"triton.cudagraphs": self._device.type == "cuda"}
        self._compiled: Any = torch.compile(self._running, dynamic=False, options=options)
        self._batch_size = deployment.batch_size
        self._is_compiled = False

    def __call__(self, images: Tensor) -> Tensor:
        run = super().__call__
        # A CUDA graph overwrites its outputs at the next call.
        return in_fixed_batches(lambda batch: run(batch).clone(), images, self._batch_size)

    @torch.no_grad()
    def _launch(self, images: Tensor) -> Tensor:
        images = images.to(self._device, self._dtype)
        if self._is_compiled:
            return self._compiled(images)
        try:
            # Dynamo reads `freezing` from the global settings, and not from the options of `torch.compile`.
            with (
                quiet(),
                torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS),
                torch._inductor.config.patch(freezing=True),
            ):
                outputs = self._compiled(images)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise InputError(
                f"torch.compile fails on this model: {first_line(error)}. Choose another --runtime."
            ) from error
        self._is_compiled = True
        return outputs
