"""From image files to the tensors that a model takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from timm.data import create_transform
from torch import Tensor
from torch.utils.data import Dataset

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
        self._examples = examples
        self._shape = preprocessing.input_size
        index_of: dict[str | None, int] = {class_id: index for index, class_id in enumerate(class_ids)}
        self.labels = [index_of.get(example.class_id, NO_LABEL) for example in examples]
        self._transform = create_transform(
            preprocessing.input_size,
            mean=preprocessing.mean,
            std=preprocessing.std,
            crop_pct=preprocessing.crop_pct,
            crop_mode=preprocessing.crop_mode,
            interpolation=preprocessing.interpolation,
        )

    def __len__(self) -> int:
        return len(self._examples)

    def batch(self, size: int) -> Tensor:
        """The first images, repeated if there are too few."""
        return torch.stack([self[index % len(self)][0] for index in range(size)])

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self._examples[index].read()
        if isinstance(image, Image.Image):
            return self._transform(
                _eight_bit(image).convert("L" if self._shape[0] == 1 else "RGB")
            ), self.labels[index]
        if tuple(image.shape) != self._shape or not image.is_floating_point():
            raise InputError(
                f"The data gives {image.dtype} tensors of shape {tuple(image.shape)}, but the model takes "
                f"floats of shape {self._shape}. Preprocess them to that, or give PIL images."
            )
        return image.float(), self.labels[index]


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
