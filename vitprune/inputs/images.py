"""From image files to the tensors that a model takes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from timm.data import create_transform
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import InterpolationMode, functional

from vitprune.core.card import Preprocessing
from vitprune.core.errors import InputError, first_line

NO_LABEL = -1


@dataclass(frozen=True)
class Example:
    """An image that is read when it is needed. A tensor counts as already preprocessed."""

    read: Callable[[], Image.Image | Tensor]
    class_id: str | None = None


class ImageSet(Dataset[tuple[Tensor, int]]):
    """Preprocessed images, each with the index of its class in `class_ids`, or `NO_LABEL`."""

    def __init__(
        self, examples: Sequence[Example], preprocessing: Preprocessing, class_ids: Sequence[str]
    ) -> None:
        self._examples, self._preprocessing = examples, preprocessing
        self._given_shape = preprocessing.input_size
        index_of: dict[str | None, int] = {class_id: index for index, class_id in enumerate(class_ids)}
        self.labels = [index_of.get(example.class_id, NO_LABEL) for example in examples]
        self._transform = create_transform(**asdict(preprocessing))

    def at(self, image_size: int | None) -> "ImageSet":
        """The same images for a model of another size."""
        other = copy.copy(self)
        other._preprocessing = self._preprocessing.at(image_size)
        other._transform = create_transform(**asdict(other._preprocessing))
        return other

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, size: int) -> Tensor:
        """The first images, repeated if there are too few."""
        return torch.stack([self[index % len(self)][0] for index in range(size)])

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self._examples[index].read()
        if isinstance(image, Image.Image):
            mode = "L" if self._given_shape[0] == 1 else "RGB"
            return self._transform(_eight_bit(image).convert(mode)), self.labels[index]
        if tuple(image.shape) != self._given_shape or not image.is_floating_point():
            raise InputError(
                f"The data gives {image.dtype} tensors of shape {tuple(image.shape)}, but the model takes "
                f"floats of shape {self._given_shape}. Preprocess them to that, or give PIL images."
            )
        return resize(image.float(), self._preprocessing.input_size[1:]), self.labels[index]


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Preprocessed images at another height and width."""
    return functional.resize(images, list(size), InterpolationMode.BICUBIC)


def read_image(path: Path) -> Image.Image:
    """The decoded image, turned the way that a viewer shows it."""
    try:
        with Image.open(path) as image:
            image.load()
            return ImageOps.exif_transpose(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {first_line(error)}.") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips 16-bit values, which turns nearly every pixel white.
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image
