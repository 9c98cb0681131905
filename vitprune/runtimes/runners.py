"""A model as a function from images to logits, on the deployment's runtime."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from vitprune.core.errors import InputError
from vitprune.core.profile import Deployment, Runtime
from vitprune.runtimes import onnx

Runner = Callable[[Tensor], Tensor]


def resolve_deployment(device: str, runtime: Runtime, batch_size: int, threads: int | None) -> Deployment:
    kind, _, index = device.partition(":")
    if device != "cpu" and not (kind == "cuda" and (index.isdigit() or device == kind)):
        raise InputError(f"--device is cpu, cuda or cuda:N, not {device}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device {device} is absent: torch sees {torch.cuda.device_count()} GPUs. Use cpu."
        )
    if kind == "cuda" and runtime == "onnx":
        raise InputError("--runtime onnx runs on the CPU only. Use --device cpu, or --runtime torch.")
    return Deployment(device, runtime, batch_size, threads or torch.get_num_threads())


def open_runner(model: nn.Module, deployment: Deployment, input_size: tuple[int, ...]) -> Runner:
    if deployment.runtime == "torch":
        return torch_runner(model)
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.export(model, input_size, path)
        return onnx.open_session(path, deployment)


def torch_runner(model: nn.Module) -> Runner:
    device = next(model.parameters()).device

    @torch.inference_mode()
    def run(images: Tensor) -> Tensor:
        logits = model(images.to(device))
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return logits

    return run


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
