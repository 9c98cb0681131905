"""Finds the preprocessing that a function applies, such as an image processor or a Dataset's transform.

What their settings mean depends on their class, so they are run on test images instead.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitprune.core.card import CROP_MODES, INTERPOLATIONS, MIN_CROP, Preprocessing
from vitprune.data.images import evaluation_transform

TEST_SIZES = ((403, 300), (300, 397))
# In levels of 255. transformers' two backends differ by about one.
MEAN_TOLERANCE = 1.0
# The side before the crop is estimated to within so many pixels.
SIDE_ERROR = 2

Run = Callable[[Image.Image], Tensor]


def read_processor(processor: Any, size: tuple[int, int, int]) -> tuple[Preprocessing, bool]:
    """Returns the preprocessing nearest to a transformers processor, and whether it is the same."""
    resample = getattr(processor, "resample", None)
    return fit_preprocessing(
        lambda image: processor(image, return_tensors="pt").pixel_values[0].float(),
        size,
        ["bilinear" if resample is None else INTERPOLATIONS[int(resample)]],
        floors_crop=True,
    )


def fit_preprocessing(
    function: Run, size: tuple[int, int, int], interpolations: Sequence[str], floors_crop: bool
) -> tuple[Preprocessing, bool]:
    """Returns the preprocessing nearest to the function, and whether it gives the same pixels.

    `size` is the model's, and stands in where the function's output has no fixed size.
    """

    def run(image: Image.Image) -> Tensor:
        return function(image.convert("L" if size[0] == 1 else "RGB"))

    black, white, red = (
        run(Image.new("RGB", TEST_SIZES[0], colour)).flatten(1).median(dim=1)[0]
        for colour in ("black", "white", "red")
    )
    std = 1 / (white - black)
    is_bgr = size[0] == 3 and bool(((red - black) * std).argmax() == 2)
    plain = Preprocessing(
        size, _rounded(-black * std), _rounded(std), interpolation=interpolations[0], bgr=is_bgr or None
    )
    images = list(map(_test_image, TEST_SIZES))
    expected = list(map(run, images))
    if expected[0].shape != expected[1].shape:
        return plain, False
    height, width = expected[0].shape[1:]
    # A ramp from black at the top to white at the bottom shows how much of the height a crop keeps.
    ramp = run(Image.linear_gradient("L").resize((4 * height, 4 * height)))[0, :, width // 2]
    kept = (
        float((ramp[-1 - height // 8] - ramp[height // 8]) * std[0])
        * height
        / max(height - 1 - 2 * (height // 8), 1)
    )
    candidates = _candidates(replace(plain, input_size=(size[0], height, width)), kept, interpolations)
    best = min(
        candidates, key=lambda each: pixel_error(each, floors_crop, zip(images, expected, strict=True))
    )
    return best, pixel_error(best, floors_crop, zip(images, expected, strict=True)) < MEAN_TOLERANCE


def pixel_error(
    preprocessing: Preprocessing, floors_crop: bool, pairs: Iterable[tuple[Image.Image, Tensor]]
) -> float:
    """Returns the mean difference from the expected tensor in levels of 255, on the worst of the images."""
    transform, std = evaluation_transform(preprocessing, floors_crop), torch.tensor(preprocessing.std)
    gaps = ((transform(image) - expected).abs().mean(dim=(1, 2)) for image, expected in pairs)
    return 255 * max(float((each * std).mean()) for each in gaps)


def _candidates(plain: Preprocessing, kept: float, interpolations: Sequence[str]) -> Iterator[Preprocessing]:
    """Yields each way to resize to the side that the share `kept` suggests, or to the input's own."""
    side = plain.input_size[1]
    estimate = round(side / min(max(kept, MIN_CROP), 1))
    sides = dict.fromkeys([side, *range(max(estimate - SIDE_ERROR, side), estimate + SIDE_ERROR + 1)])
    for resized, mode, interpolation in product(sides, CROP_MODES.values(), interpolations):
        share = side / resized
        # timm rounds `side / share` down.
        share = share if int(side / share) == resized else math.nextafter(share, 0)
        if share >= MIN_CROP:
            yield replace(plain, crop_pct=share, crop_mode=mode, interpolation=interpolation)


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{each:.6g}") + 0.0 for each in values.tolist())


def _test_image(size: tuple[int, int]) -> Image.Image:
    pixels = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
