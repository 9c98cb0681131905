"""Classifies images with a run's model.onnx, which carries its own labels and preprocessing.

It needs onnxruntime, numpy and Pillow, and neither vitprune nor torch.

python examples/classify_onnx.py runs/my-run/model.onnx cat.jpg dog.jpg
"""

import json
import sys
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def preprocess(image: Image.Image, settings: dict[str, Any]) -> np.ndarray:
    """timm's evaluation transform, for 8-bit images: resize, crop the centre, and normalise."""
    channels, height, width = settings["input_size"]
    image = ImageOps.exif_transpose(image).convert("L" if channels == 1 else "RGB")
    resample = Image.Resampling[settings["interpolation"].upper()]
    image = image.resize(resized_size(image.size, settings), resample)
    has_border = settings["crop_mode"] == "border"
    fill = tuple(round(255 * mean) for mean in settings["mean"]) if has_border else 0
    canvas = Image.new(image.mode, (width, height), fill)
    canvas.paste(image, (offset(width, image.width), offset(height, image.height)))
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


def offset(wanted: int, given: int) -> int:
    """torchvision rounds down where it pads, and to the even number where it crops."""
    return (wanted - given) // 2 if wanted > given else -round((given - wanted) / 2)


def main(model: str, *paths: str) -> None:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    card = json.loads(session.get_modelmeta().custom_metadata_map["model.json"])
    if card.get("own_transform") or not card["labels"]:
        sys.exit(f"{model} is a backbone, or needs the transform that it was made with.")
    for path in paths:
        with Image.open(path) as image:
            logits = session.run(["logits"], {"images": preprocess(image, card["preprocessing"])[None]})[0][0]
        probability = 1 / np.exp(logits - logits.max()).sum()
        print(f"{path}\t{card['labels'][logits.argmax()]}\t{probability:.1%}")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
