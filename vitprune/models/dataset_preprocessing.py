"""The preprocessing of a `Dataset` that prepares its own images. It is stored only if it is proven."""

import copy
from contextlib import suppress
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vitprune.core.card import Preprocessing
from vitprune.data.images import Transform, evaluation_transform
from vitprune.models.processors import MEAN_TOLERANCE, fit_preprocessing, pixel_error

CHECKED_ITEMS = 8
USUAL_INTERPOLATIONS = ("bilinear", "bicubic")


def transform_of(dataset: Any) -> Transform | None:
    """Returns the `transform` of a Dataset, or of the one that it is a subset of."""
    inner = getattr(dataset, "dataset", None)
    return getattr(dataset, "transform", None) or (None if inner is None else transform_of(inner))


def proven_preprocessing(dataset: Any, usual: Preprocessing, floors_crop: bool) -> Preprocessing | None:
    """Returns a preprocessing that turns the Dataset's own pictures into the tensors that the model gets.

    Args:
        usual: The model's preprocessing. It also finishes the items of a Dataset that gives PIL images.
    """
    if not (transform := transform_of(dataset)):
        return None
    finish = evaluation_transform(usual, floors_crop)

    def as_tensor(item: Any) -> Tensor:
        image = item[0] if isinstance(item, tuple | list) else item
        return image.detach().cpu().float() if isinstance(image, Tensor) else finish(image)

    # A user's transform can fail in any way on a picture that is not one of its own.
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        pictures: list[Image.Image] = []
        watched = _watched(dataset, pictures)
        tensors = [
            as_tensor(watched[place * len(dataset) // CHECKED_ITEMS]) for place in range(CHECKED_ITEMS)
        ]
        pairs = list(zip(pictures, tensors, strict=True))
        if pixel_error(usual, floors_crop, pairs) < MEAN_TOLERANCE:
            return usual
        fitted, is_exact = fit_preprocessing(
            lambda image: as_tensor(transform(image)), usual.input_size, USUAL_INTERPOLATIONS, floors_crop
        )
        if (
            is_exact
            and fitted.input_size == usual.input_size
            and pixel_error(fitted, floors_crop, pairs) < MEAN_TOLERANCE
        ):
            return fitted
    return None


def _watched(dataset: Any, pictures: list[Image.Image]) -> Any:
    """Returns a shallow copy whose transform also adds each picture that it is given to `pictures`."""
    watched = copy.copy(dataset)
    if transform := getattr(dataset, "transform", None):

        def record(picture: Image.Image) -> Any:
            pictures.append(picture)
            return transform(picture)

        watched.transform = record
    else:
        watched.dataset = _watched(dataset.dataset, pictures)
    return watched
