"""The preprocessing of a transformers image processor.

What a setting means depends on the processor's class, so it is found by running the processor on test images.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vitprune.core.card import INTERPOLATIONS, MIN_CROP, Preprocessing
from vitprune.inputs.images import evaluation_transform

TEST_SIZES = ((403, 300), (300, 397))
# In levels of 255. The library's two backends differ by about one.
MEAN_TOLERANCE = 1.0


def read_processor(processor: Any, size: tuple[int, int, int]) -> tuple[Preprocessing, bool]:
    """The nearest preprocessing, and whether it gives the processor's pixels.

    `size` is the model's, and stands in where the processor's output has no fixed size.
    """
    mode = "L" if size[0] == 1 else "RGB"

    def run(image: Image.Image) -> Tensor:
        return processor(image.convert(mode), return_tensors="pt").pixel_values[0].float()

    black, white = (
        run(Image.new("L", TEST_SIZES[0], level)).flatten(1).median(dim=1)[0] for level in (0, 255)
    )
    std = 1 / (white - black)
    plain = Preprocessing(
        size, _rounded(-black * std), _rounded(std), interpolation=_interpolation(processor)
    )
    images = [_test_image(each).convert(mode) for each in TEST_SIZES]
    expected = list(map(run, images))
    if expected[0].shape != expected[1].shape:
        return plain, False

    def error(preprocessing: Preprocessing) -> float:
        transform = evaluation_transform(preprocessing, floors_crop=True)
        gaps = [
            (transform(image) - pixels).abs().mean() for image, pixels in zip(images, expected, strict=True)
        ]
        return 255 * float(max(gaps) * std.max())

    height, width = expected[0].shape[1:]
    best = min(_candidates(replace(plain, input_size=(size[0], height, width)), processor), key=error)
    return best, error(best) < MEAN_TOLERANCE


def flips_channels(processor: Any) -> bool:
    return bool(getattr(processor, "do_flip_channel_order", False))


def _candidates(plain: Preprocessing, processor: Any) -> Iterator[Preprocessing]:
    """Each way to resize before the crop: to a stated size, by a stated share, or by ImageNet's usual one."""
    side = plain.input_size[1]
    shares = (1, getattr(processor, "crop_pct", None) or 1, 0.875)
    stated = [each for each in dict(processor.size or {}).values() if each]
    for resized, mode in product(
        dict.fromkeys([*(int(side / each) for each in shares), *stated]), ("squash", "center")
    ):
        share = side / resized
        # timm rounds `side / share` down.
        share = share if int(side / share) == resized else math.nextafter(share, 0)
        if MIN_CROP <= share <= 1:
            yield replace(plain, crop_pct=share, crop_mode=mode)


def _interpolation(processor: Any) -> str:
    resample = getattr(processor, "resample", None)
    return "bilinear" if resample is None else INTERPOLATIONS[int(resample)]


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{each:.6g}") + 0.0 for each in values.tolist())


def _test_image(size: tuple[int, int]) -> Image.Image:
    pixels = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
