"""A model as a function from images to logits, on the deployment's runtime."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from vitprune.core.profile import Deployment, Runtime
from vitprune.runtimes import onnx
from vitprune.runtimes.devices import check_device, finish, uses_tf32
from vitprune.runtimes.providers import check_provider
from vitprune.runtimes.timing import Call, CudaCall

Runner = Callable[[Tensor], Tensor]


def resolve_deployment(device: str, runtime: Runtime, batch_size: int, threads: int | None) -> Deployment:
    check_device(device)
    if runtime == "onnx":
        check_provider(device)
    return Deployment(device, runtime, batch_size, threads or torch.get_num_threads(), uses_tf32(device))


def open_runner(model: nn.Module, deployment: Deployment, input_size: tuple[int, ...]) -> Runner:
    if deployment.runtime == "torch":
        return torch_runner(model)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.export(model, input_size, path)
        return onnx.open_session(path, deployment)


def torch_runner(model: nn.Module) -> Runner:
    return _TorchRunner(model)


def bind(runner: Runner, images: Tensor) -> Call:
    """The call to time. For torch, the images are on the device already; onnxruntime copies them."""
    if not isinstance(runner, _TorchRunner):
        return partial(runner, images)
    images = images.to(runner.device)
    if images.is_cuda:
        return CudaCall(partial(runner.launch, images), images.device)
    return partial(runner, images)


class _TorchRunner:
    def __init__(self, model: nn.Module) -> None:
        self._model, self.device = model, next(model.parameters()).device

    @torch.inference_mode()
    def launch(self, images: Tensor) -> Tensor:
        return self._model(images.to(self.device))

    def __call__(self, images: Tensor) -> Tensor:
        logits = self.launch(images)
        finish(self.device)
        return logits


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
