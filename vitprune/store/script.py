"""What it takes to serve a model's file: the script that runs it, and the inputs that it takes."""

import json
import re
from pathlib import Path

from vitprune.core import predict_script
from vitprune.core.card import ONNX, OPENVINO, Card, ModelCard
from vitprune.core.deployment import PRECISION_HINTS, Deployment
from vitprune.core.result import OnTarget, Result

# The package that runs each file.
PACKAGES = {ONNX: "onnxruntime", OPENVINO: "openvino"}
SETTINGS = re.compile(r"^SERVED: .*?}$", re.MULTILINE | re.DOTALL)


def served_file(result: Result) -> str:
    """Returns the file that a run timed, or its ONNX file if only PyTorch can run that one."""
    return OPENVINO if result.verified_file == OPENVINO else ONNX


def has_script(card: Card) -> bool:
    """Tells whether a script can go from an image file to an answer without the user's own code."""
    return isinstance(card, ModelCard) and not card.own_transform and card.task != "features"


def script_for(file: str, deployment: Deployment, warning: str | None, there: OnTarget | None = None) -> str:
    """Returns `predict.py`, set to run `file` with the threads and the precision of its measurement.

    A file that was made for another machine gets the settings `there`, and the latency that is predicted.
    """
    predicted = {}
    if there and there.deployment.runtime == ("openvino" if file == OPENVINO else "onnx"):
        deployment, predicted = there.deployment, {"predicted_ms": there.predicted_latency_ms}
    settings = {
        "file": file,
        "device": deployment.device if deployment.runtime == "onnx" else "cpu",
        "batch_size": deployment.batch_size,
        "threads": deployment.threads,
        "precision": PRECISION_HINTS[deployment.dtype if file == OPENVINO else None],
    }
    settings |= predicted | ({"warning": warning} if warning else {})
    line = f"SERVED: dict[str, Any] = {json.dumps(settings, indent=4)}"
    return SETTINGS.sub(lambda _: line, Path(predict_script.__file__).read_text(encoding="utf-8"), count=1)


def inputs_in_words(card: Card, file: str, batch_size: int, takes_pixels: bool = False) -> str:
    """Describes a file's input. OpenVINO's files are built for the deployment's batch size alone."""
    batch, sizes = ("batch", "at any batch size")
    if file == OPENVINO:
        batch, sizes = str(batch_size), f"in batches of exactly {batch_size}"
    if takes_pixels:
        return (
            f"uint8 pixels of shape ({batch}, height, width, {card.input_shape[0]}), of any size and {sizes}"
        )
    return f"float32 images of shape ({batch}, {', '.join(map(str, card.input_shape))}), {sizes}"
