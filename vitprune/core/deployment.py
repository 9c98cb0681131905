"""The conditions that a model is deployed under."""

from dataclasses import dataclass, field
from typing import Literal

# OpenVINO's names for a deployment's `dtype`. It would take bfloat16 unasked where the CPU has it.
PRECISION_HINTS = {None: "f32", "bfloat16": "bf16", "float16": "f16"}


@dataclass(frozen=True)
class Deployment:
    """The conditions that a model runs under. `tf32` says whether CUDA rounds float32 products.

    `dtype` is the float precision, unless that is float32.
    """

    device: str
    runtime: str
    batch_size: int
    threads: int
    tf32: bool | None = field(default=None, compare=False)
    dtype: Literal["bfloat16", "float16"] | None = None

    def __str__(self) -> str:
        tf32 = "" if self.tf32 is None else f", TF32 {'on' if self.tf32 else 'off'}"
        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        runtime = f"{self.runtime} with {self.dtype} for floats" if self.dtype else self.runtime
        return f"{self.device}, {runtime}, batch {self.batch_size}, {threads}{tf32}"
