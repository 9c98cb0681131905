"""Which of onnxruntime's providers runs a model."""

from pathlib import Path
from typing import Any

import torch

from vitprune.core.errors import InputError
from vitprune.core.profile import Deployment

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def check_provider(device: str) -> None:
    # Imported late, so that `runtimes.onnx` has turned telemetry off.
    import onnxruntime

    if device == "mps":
        raise InputError("--runtime onnx cannot run on --device mps. Use --device cpu, or --runtime torch.")
    if device != "cpu" and CUDA not in onnxruntime.get_available_providers():
        raise InputError(
            f"--runtime onnx on --device {device} needs onnxruntime-gpu in place of onnxruntime. "
            "Install that, or use --runtime torch."
        )


def create_session(path: Path | bytes, options: Any, deployment: Deployment) -> Any:
    """On the CPU, unless onnxruntime on a GPU is what is deployed."""
    import onnxruntime

    if deployment.runtime != "onnx" or deployment.device == "cpu":
        return onnxruntime.InferenceSession(path, options, [CPU])
    index = torch.device(deployment.device).index
    # The provider would use TF32 unasked, and the deployment states whether it is used.
    settings = {"device_id": index or 0, "use_tf32": int(bool(deployment.tf32))}
    session = onnxruntime.InferenceSession(path, options, [(CUDA, settings), CPU])
    if CUDA not in session.get_providers():
        raise InputError("its CUDA provider did not start. Check the CUDA and cuDNN libraries")
    return session
