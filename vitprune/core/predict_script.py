"""Runs the model beside this file on images, as it was run when it was measured.

It needs NumPy, Pillow and the model's runtime, which is onnxruntime for model.onnx and OpenVINO for
model.xml. The model's file carries its own labels and preprocessing.
"""

import argparse
import io
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

# The model's file and the settings that it is served with. A model that missed its target has a `warning`,
# and one that was made for another machine has the `predicted_ms` of a batch there.
SERVED: dict[str, Any] = {
    "file": "model.onnx",
    "device": "cpu",
    "batch_size": 1,
    "threads": 0,
    "precision": "f32",
}
# Pillow's own limit is below a 200-megapixel phone's.
MAX_PIXELS = 256_000_000
# Deep images that never reach this share of white may not use their format's whole range.
LEAST_PEAK = 1 / 4
WARM_UP_SECONDS, BENCHMARK_SECONDS = 1, 5
# The fewest calls that a percentile is taken from.
MIN_PERCENTILE_CALLS = 200
UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Model(NamedTuple):
    """An opened file.

    Attributes:
        card: The labels, the task and the preprocessing.
        takes_pixels: Whether the file does its own preprocessing.
        batch_size: The only batch size that it takes, or None if it takes any.
    """

    run: Callable[[np.ndarray], np.ndarray]
    card: dict[str, Any]
    takes_pixels: bool
    batch_size: int | None


def open_onnx(path: Path, threads: int) -> Model:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    providers = ["CUDAExecutionProvider"] * (SERVED["device"] != "cpu") + ["CPUExecutionProvider"]
    session = onnxruntime.InferenceSession(path, options, providers)
    card, name = session.get_modelmeta().custom_metadata_map["model.json"], session.get_inputs()[0].name
    return Model(lambda batch: session.run(None, {name: batch})[0], json.loads(card), name == "pixels", None)


def open_openvino(path: Path, threads: int) -> Model:
    # OpenVINO reports each import to its makers, unless this package seems to be absent.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": SERVED["precision"],
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return Model(
        lambda batch: request.infer([batch], share_inputs=True)[0],
        json.loads(model.get_rt_info(["vitprune", "model.json"]).astype(str)),
        "pixels" in model.input().get_names(),
        model.input().get_partial_shape()[0].get_length(),
    )


def as_batch(image: Image.Image, model: Model, size: int) -> np.ndarray:
    """Returns a batch that repeats one image, so that its answer depends on no other."""
    settings, image = model.card["preprocessing"], ImageOps.exif_transpose(image)
    if model.takes_pixels:
        inputs = np.atleast_3d(np.asarray(eight_bit(image, settings | {"bgr": False})))
    else:
        inputs = preprocess(eight_bit(image, settings), settings, model.card.get("floors_crop", False))
    return np.ascontiguousarray(np.repeat(inputs[None], size, axis=0))


def is_deep(image: Image.Image) -> bool:
    """Tells whether an image has over 8 bits a pixel."""
    return image.mode.startswith(("I", "F"))


def range_fault(image: Image.Image, settings: dict[str, Any]) -> str | None:
    """Describes a deep image that would turn out white or nearly black, in a model without a white level."""
    if not is_deep(image) or settings.get("white_level"):
        return None
    values, white = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
    if values.min() >= 0 and LEAST_PEAK * white <= values.max() <= white:
        return None
    found = f"{values.min():g} to {values.max():g}"
    return f"has values from {found}, but the model takes 0 for black and {white} for white"


def eight_bit(image: Image.Image, settings: dict[str, Any]) -> Image.Image:
    """Returns the image with 8 bits and the model's channels. Alpha is dropped, as it is in training."""
    if is_deep(image):
        # Pillow's own conversion would clip deep values, and not scale them.
        values, white = np.asarray(image), settings.get("white_level") or (image.mode == "F")
        if not settings.get("white_level") and not 0 <= values.min() <= values.max() <= (white or 2**16 - 1):
            raise ValueError(f"it {range_fault(image, settings)}")
        scaled = (values * (255 / white)).round() if white else values >> 8
        image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    image = image.convert("RGBA") if image.mode == "P" else image
    if settings["input_size"][0] == 1:
        return image.convert("L")
    image = image.convert("RGB")
    return Image.merge("RGB", image.split()[::-1]) if settings.get("bgr") else image


def preprocess(image: Image.Image, settings: dict[str, Any], floors_crop: bool = False) -> np.ndarray:
    """Resizes an 8-bit image, crops its centre and normalises it, exactly as timm's transform does."""
    channels, height, width = settings["input_size"]
    resample = Image.Resampling[settings["interpolation"].upper()]
    image = image.resize(resized_size(image.size, settings), resample)
    has_border = settings["crop_mode"] == "border"
    fill = tuple(round(255 * mean) for mean in settings["mean"]) if has_border else 0
    canvas = Image.new(image.mode, (width, height), fill)
    canvas.paste(image, (offset(width, image.width, floors_crop), offset(height, image.height, floors_crop)))
    planes = np.asarray(canvas).reshape(height, width, channels).transpose(2, 0, 1)
    mean, std = (np.array(settings[key], np.float32)[:, None, None] for key in ("mean", "std"))
    return (np.ascontiguousarray(planes, np.float32) / 255 - mean) / std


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
    """Spells out the characters in a name that a terminal would obey, or that would turn its line round."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], name)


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


def benchmark(model: Model, batch: np.ndarray) -> str:
    """Times consecutive calls after a warm-up, and returns the figures as a sentence."""

    def calls_ms(seconds: float) -> list[float]:
        times = [time.perf_counter()]
        while times[-1] - times[0] < seconds:
            model.run(batch)
            times.append(time.perf_counter())
        return list(1000 * np.diff(times))

    calls_ms(WARM_UP_SECONDS)
    timed = calls_ms(BENCHMARK_SECONDS)
    tail = f", 95th percentile {np.percentile(timed, 95):.3f} ms" * (len(timed) >= MIN_PERCENTILE_CALLS)
    return f"Measured: median {np.median(timed):.3f} ms{tail}, over {len(timed):,} batches of {len(batch)}."


def read_batch(path: str, model: Model, size: int) -> np.ndarray:
    try:
        with pixel_limit(), Image.open(path) as image:
            batch = as_batch(image, model, size)
            if fault := range_fault(image, model.card["preprocessing"]):
                print(f"Warning: {shown(path)} {fault}.", file=sys.stderr)
            return batch
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"Cannot read the image {shown(path)}: {shown(str(error))}")


@contextmanager
def pixel_limit() -> Iterator[None]:
    """A context in which Pillow opens images of up to `MAX_PIXELS`, and does not warn."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def open_model(path: Path, threads: int) -> Model:
    runtime, opener = ("openvino", open_openvino) if path.suffix == ".xml" else ("onnxruntime", open_onnx)
    try:
        model = opener(path, threads)
    except ImportError:
        sys.exit(f"{path.name} runs on {runtime}. Install it with: pip install {runtime}")
    # The runtimes' errors share no narrower base class.
    except Exception as error:
        sys.exit(f"Cannot open {shown(str(path))}: {shown(str(error))}")
    card = model.card
    if card.get("own_transform") or card.get("task") == "features" or "preprocessing" not in card:
        sys.exit(f"{shown(str(path))} is a backbone, or needs the transform that it was made with.")
    return model


def main() -> None:
    escape_unencodable_output()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", help="image files, after another .onnx or .xml file if you like")
    parser.add_argument("--benchmark", action="store_true", help="time the model, on the first image if any")
    parser.add_argument("--num-threads", type=int, default=SERVED["threads"], help="(default: %(default)s)")
    flags = parser.parse_intermixed_args()
    paths, file = flags.images, Path(__file__).with_name(SERVED["file"])
    if paths and paths[0].endswith((".onnx", ".xml")):
        file = Path(paths.pop(0))
    if not (paths or flags.benchmark):
        parser.error("give image files, or --benchmark")
    model = open_model(file, flags.num_threads)
    card = model.card
    if "warning" in SERVED:
        print(f"Warning: {SERVED['warning']}", file=sys.stderr)
    if flags.benchmark:
        size = model.batch_size or SERVED["batch_size"]
        noise = Image.effect_noise(card["preprocessing"]["input_size"][:0:-1], 64)
        print(benchmark(model, read_batch(paths[0], model, size) if paths else as_batch(noise, model, size)))
        if "fallback_threshold" in card:
            print("That is for one image. The time depends on whether the small model is sure of it.")
        if "predicted_ms" in SERVED and (file.name, flags.num_threads) == (SERVED["file"], SERVED["threads"]):
            print(f"Predicted from the target's latency table: {SERVED['predicted_ms']:.3f} ms.")
        return
    for path in paths:
        outputs = model.run(read_batch(path, model, model.batch_size or 1))[0]
        print(f"{shown(path)}\t{as_text(prediction(outputs, card.get('task', 'classify'), card['labels']))}")


if __name__ == "__main__":
    main()
