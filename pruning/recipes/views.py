"""The views of a training image: the image itself, its mirror image, and random crops of it.

A view is fixed by its number and its image's, so the teacher's outputs for it are computed once and stored,
as in FKD by Shen and Xing.
"""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from vitprune.pruning.batches import Images, size

# The least share of an image that a crop shows, and the most that it is stretched, on a log scale.
MIN_AREA, MAX_LOG_ASPECT = 0.5, 0.15


def view_of(image: Tensor, view: int, index: int, shape: Sequence[int]) -> Tensor:
    """Returns a view of the preprocessed image number `index`, resized to `shape`."""
    height, width, is_flipped = *image.shape[1:], view == 1
    if view > 1:
        area, aspect, flip, left, top = np.random.default_rng([view, index]).random(5)
        side = math.sqrt(MIN_AREA + (1 - MIN_AREA) * area)
        stretch, is_flipped = math.exp(MAX_LOG_ASPECT * (2 * aspect - 1)), flip < 0.5
        rows, columns = math.ceil(height * min(side / stretch, 1)), math.ceil(width * min(side * stretch, 1))
        top, left = round(top * (height - rows)), round(left * (width - columns))
        image = image[:, top : top + rows, left : left + columns]
    if image.shape[1:] != tuple(shape):
        image = functional.interpolate(image[None], list(shape), mode="bicubic", antialias=True)[0]
    return image.flip(2) if is_flipped else image


class View(Dataset[tuple[Tensor, int]]):
    """One view of each image, at the image's own size. The first image has the number `offset`."""

    def __init__(self, images: Images, view: int, offset: int = 0) -> None:
        self._images, self._view, self._offset = images, view, offset

    def __len__(self) -> int:
        return size(self._images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, label = self._images[index]
        if self._view:
            image = view_of(image, self._view, self._offset + index, image.shape[1:])
        return image, label
