"""The differences between the CPU, CUDA and MPS when a model is run and timed."""

import os
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Literal

import joblib
import torch
from torch import nn

from vitprune.core.copying import copy_module
from vitprune.core.deployment import Deployment
from vitprune.core.errors import InputError, first_line


def check_device(device: str, flag: str = "--device") -> None:
    kind, _, index = device.partition(":")
    if device not in ("cpu", "cuda", "mps") and not (kind == "cuda" and index.isdigit()):
        raise InputError(f"{flag} is cpu, cuda, cuda:N or mps, not {device}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"{flag} {device} is absent: torch sees {torch.cuda.device_count()} GPUs. Use cpu.")
    if kind == "cuda":
        # Only this tests the driver. torch gives the reason as a warning.
        with warnings.catch_warnings(record=True, action="always") as caught:
            is_available = torch.cuda.is_available()
        if not is_available:
            cause = f": {first_line(caught[0].message)}" if caught else ""  # type: ignore[arg-type]
            raise InputError(
                f"{flag} {device} does not start{cause}. This torch is built for CUDA "
                f"{torch.version.cuda}: update the driver, or install a build of torch for an older CUDA."
            )
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError(f"{flag} mps is absent: it needs a Mac with Apple silicon. Use cpu.")


def training_device(asked: str | None, deployed: str) -> str:
    """Returns where a run scores, repairs and finetunes. Unless one is asked for, it is the best present."""
    return asked or ("cuda" if deployed == "cpu" and has_working_gpus() else deployed)


@cache
def has_working_gpus() -> bool:
    """Tells whether each of this machine's processes can have a GPU that this build of torch runs on."""
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return False
    with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
        return bool(torch.ones(1, device=f"cuda:{os.environ.get('LOCAL_RANK', 0)}").sum())
    return False


def on_device(model: nn.Module, device: str) -> nn.Module:
    """Returns the model if it is on the device already, and else a copy that is."""
    own, wanted = next(model.parameters()).device, torch.device(device)
    is_there = own.type == wanted.type and wanted.index in (None, own.index or 0)
    return model if is_there else copy_module(model).to(wanted)


def uses_tf32(device: str) -> bool | None:
    """Whether float32 matrix products are rounded to TF32, which only CUDA has. torch's default is not to."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32" if device.startswith("cuda") else None


def half_precision(device: str) -> Literal["bfloat16", "float16"] | None:
    """The 16-bit float that the hardware multiplies in. Emulated, either is slower than float32."""
    if device.startswith("cuda"):
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device == "mps":
        return "float16"
    capabilities = torch.cpu.get_capabilities()
    return "bfloat16" if capabilities.get("amx_bf16") or capabilities.get("avx512_bf16") else None


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def default_threads() -> int:
    """Returns the threads that a deployment has unless `--num-threads` is given: torch's own number.

    torchrun sets that to 1 in each of its processes, which is not how the model will be served.
    """
    if torch.distributed.is_available() and torch.distributed.is_torchelastic_launched():
        return joblib.cpu_count(only_physical_cores=True)
    return torch.get_num_threads()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def deployed_as(deployment: Deployment) -> Iterator[None]:
    """A context with the deployment's threads, in which convolutions use TF32 only if matrix products do.

    cuDNN would use it unasked, so that float32 would mean less in torch than in onnxruntime.
    """
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    # torch's exporters read this older flag, and fail if it disagrees with the newer two.
    cudnn.allow_tf32 = bool(uses_tf32("cuda"))
    try:
        with torch_threads(deployment.threads):
            yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


def machine_name(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
