"""Runs the model.onnx beside this file on images. That file carries its own labels and preprocessing.

It needs onnxruntime, numpy and Pillow, and neither vitprune nor torch.

python predict.py [MODEL.onnx] cat.jpg dog.jpg
"""

import io
import json
import os
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps


def preprocess(image: Image.Image, settings: dict[str, Any], floors_crop: bool = False) -> np.ndarray:
    """timm's evaluation transform: resize, crop the centre, and normalise."""
    channels, height, width = settings["input_size"]
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion would clip deep values.
        deep = np.asarray(image)
        image = Image.fromarray(((deep * 255).round() if image.mode == "F" else deep >> 8).astype(np.uint8))
    image = image.convert("L" if channels == 1 else "RGB")
    resample = Image.Resampling[settings["interpolation"].upper()]
    image = image.resize(resized_size(image.size, settings), resample)
    has_border = settings["crop_mode"] == "border"
    fill = tuple(round(255 * mean) for mean in settings["mean"]) if has_border else 0
    canvas = Image.new(image.mode, (width, height), fill)
    canvas.paste(image, (offset(width, image.width, floors_crop), offset(height, image.height, floors_crop)))
    pixels = np.asarray(canvas).reshape(height, width, channels) / 255
    return ((pixels - settings["mean"]) / settings["std"]).transpose(2, 0, 1).astype(np.float32)


def resized_size(size: tuple[int, int], settings: dict[str, Any]) -> tuple[int, int]:
    height, width = (int(side / settings["crop_pct"]) for side in settings["input_size"][1:])
    if settings["crop_mode"] == "squash":
        return width, height
    if settings["crop_mode"] == "center" and width == height:
        return int(width * size[0] / min(size)), int(height * size[1] / min(size))
    ratio = (max if settings["crop_mode"] == "border" else min)(size[0] / width, size[1] / height)
    return round(size[0] / ratio), round(size[1] / ratio)


def offset(wanted: int, given: int, floors_crop: bool) -> int:
    """torchvision rounds down where it pads, and to the even number where it crops."""
    if wanted > given:
        return (wanted - given) // 2
    return -((given - wanted) // 2 if floors_crop else round((given - wanted) / 2))


def prediction(outputs: np.ndarray, task: str, labels: Sequence[str]) -> dict[str, Any]:
    """The meaning of one image's outputs."""
    outputs = np.ravel(outputs).astype(float)
    if task == "embeddings":
        return {"embedding": outputs.tolist()}
    if task == "regression":
        return {"values": dict(zip(labels, outputs.tolist(), strict=True))}
    if task == "multi-label":
        present = [index for index in np.argsort(-outputs) if outputs[index] > 0]
        return {"labels": {labels[index]: float(1 / (1 + np.exp(-outputs[index]))) for index in present}}
    # A single logit is that of the second class against the first.
    logits = np.append(0, outputs) if len(outputs) == 1 else outputs
    index = int(logits.argmax())
    return {
        "index": index,
        "label": labels[index],
        "probability": float(1 / np.exp(logits - logits.max()).sum()),
    }


def shown(name: str) -> str:
    """A name without control characters, which a terminal would obey."""
    return "".join(ascii(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cs") else each for each in name)


def as_text(found: dict[str, Any]) -> str:
    if "embedding" in found:
        return " ".join(f"{each:.6g}" for each in found["embedding"])
    if "values" in found:
        return "\t".join(f"{shown(name)}\t{value:.6g}" for name, value in found["values"].items())
    shares = found["labels"] if "labels" in found else {found["label"]: found["probability"]}
    return "\t".join(f"{shown(name)}\t{share:.1%}" for name, share in shares.items())


def escape_unencodable_output() -> None:
    """Standard output may lack a label's characters, as in a file redirected on Windows."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def main(*paths: str) -> None:
    escape_unencodable_output()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    model = Path(__file__).with_name("model.onnx")
    if paths[0].endswith(".onnx"):
        model, paths = Path(paths[0]), paths[1:]
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    card = json.loads(session.get_modelmeta().custom_metadata_map["model.json"])
    if card.get("own_transform") or card.get("task") == "features" or "preprocessing" not in card:
        sys.exit(f"{model} is a backbone, or needs the transform that it was made with.")
    for path in paths:
        try:
            with Image.open(path) as image:
                pixels = preprocess(image, card["preprocessing"], card.get("floors_crop", False))
        except OSError as error:
            sys.exit(f"Cannot read the image {shown(path)}: {shown(str(error))}")
        outputs = session.run(None, {"images": pixels[None]})[0]
        print(f"{shown(path)}\t{as_text(prediction(outputs, card.get('task', 'classify'), card['labels']))}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
