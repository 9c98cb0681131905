"""The differences between the CPU, CUDA and MPS when a model is run and timed."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import joblib
import torch

from vitprune.core.errors import InputError, first_line


def check_device(device: str) -> None:
    kind, _, index = device.partition(":")
    if device not in ("cpu", "cuda", "mps") and not (kind == "cuda" and index.isdigit()):
        raise InputError(f"--device is cpu, cuda, cuda:N or mps, not {device}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device {device} is absent: torch sees {torch.cuda.device_count()} GPUs. Use cpu."
        )
    if kind == "cuda":
        # Only this tests the driver. torch gives the reason as a warning.
        with warnings.catch_warnings(record=True, action="always") as caught:
            is_available = torch.cuda.is_available()
        if not is_available:
            cause = f": {first_line(caught[0].message)}" if caught else ""  # type: ignore[arg-type]
            raise InputError(
                f"--device {device} does not start{cause}. This torch is built for CUDA "
                f"{torch.version.cuda}: update the driver, or install a build of torch for an older CUDA."
            )
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps is absent: it needs a Mac with Apple silicon. Use cpu.")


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


def machine_name(device: str) -> str:
    if device.startswith("cuda"):
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
