"""From image files to the tensors that a model takes."""

import copy
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from timm.data import create_transform
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import CenterCrop, InterpolationMode, functional

from vitprune.core.card import ModelCard, Preprocessing, TaskName
from vitprune.core.digest import digest
from vitprune.core.errors import InputError, first_line
from vitprune.core.limits import MAX_ASPECT, MAX_PIXELS
from vitprune.inputs.copies import Signature
from vitprune.inputs.labels import LabelFormat

Transform = Callable[[Any], Any]


@dataclass(frozen=True)
class Example:
    """An image that is read when it is needed. A tensor counts as already preprocessed.

    One that comes from a file has its path as `name` and, once it was decoded, a `digest` of its pixels
    and a `signature` that its near copies share.
    """

    read: Callable[[], Image.Image | Tensor]
    class_id: str | None = None
    name: str = ""
    digest: str = ""
    signature: Signature | None = None

    def transformed(self, transform: Transform, channels: int) -> "Example":
        def read() -> Tensor:
            image = self.read()
            pixels = transform(_plain(image, channels) if isinstance(image, Image.Image) else image)
            if not isinstance(pixels, Tensor):
                raise InputError(
                    f"transform must give a tensor, not a {type(pixels).__name__}. End it with ToTensor."
                )
            return pixels

        return replace(self, read=read)


def names_digest(examples: Sequence[Example]) -> str:
    """A hash of the files' names and classes, which stay the same on another machine."""
    listed = sorted(ascii((Path(each.name).name, each.class_id)) for each in examples)
    return digest("".join(listed).encode())


class ImageSet(Dataset[tuple[Tensor, Any]]):
    """Preprocessed images, each with its label as `LabelFormat.encode` gives it."""

    def __init__(
        self,
        examples: Sequence[Example],
        preprocessing: Preprocessing,
        class_ids: Sequence[str],
        task: TaskName = "classify",
        floors_crop: bool = False,
        keeps_size: bool = False,
    ) -> None:
        self._examples, self._preprocessing = examples, preprocessing
        self._given_shape = preprocessing.input_size
        self._floors_crop, self._keeps_size = floors_crop, keeps_size
        self._transform = evaluation_transform(preprocessing, floors_crop)
        label_format = LabelFormat(task, len(class_ids), tuple(class_ids))
        self.labels: list[Any] = label_format.encode([example.class_id for example in examples])

    @classmethod
    def of(cls, examples: Sequence[Example], card: ModelCard) -> "ImageSet":
        return cls(
            examples, card.preprocessing, card.class_ids, card.task, card.floors_crop, card.resizes_inside
        )

    @property
    def names_digest(self) -> str:
        return names_digest(self._examples)

    def at(self, image_size: int | None) -> "ImageSet":
        """The same images for a model of another size, unless models resize them themselves."""
        return self if self._keeps_size else self.using(self._preprocessing.at(image_size))

    def using(self, preprocessing: Preprocessing) -> "ImageSet":
        other = copy.copy(self)
        other._preprocessing = preprocessing
        other._transform = evaluation_transform(preprocessing, self._floors_crop)
        return other

    def transformed_by(self, transform: Transform) -> "ImageSet":
        """The same files, with `transform` in place of the preprocessing."""
        other = copy.copy(self)
        other._transform = transform
        return other

    def only(self, places: Sequence[int]) -> "ImageSet":
        other = copy.copy(self)
        other._examples = [self._examples[place] for place in places]
        other.labels = [self.labels[place] for place in places]
        return other

    def __len__(self) -> int:
        return len(self._examples)

    def name(self, index: int) -> str:
        return self._examples[index].name

    def picture(self, index: int) -> Image.Image:
        """For people to look at. A tensor's normalisation is unknown, so its own range stands in."""
        image = self._examples[index].read()
        if isinstance(image, Tensor):
            pixels = image.detach().float().cpu().nan_to_num()
            image = functional.to_pil_image((pixels - pixels.min()) / (pixels.max() - pixels.min() + 1e-12))
        return _plain(image, 3)

    def batch(self, size: int) -> Tensor:
        """The first images, repeated if there are too few."""
        return torch.stack([self[index % len(self)][0] for index in range(size)])

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        image = self._examples[index].read()
        if isinstance(image, Image.Image):
            return self._transform(_plain(image, self._given_shape[0])), self.labels[index]
        if tuple(image.shape) != self._given_shape or not image.is_floating_point():
            raise InputError(
                f"The data gives {image.dtype} tensors of shape {tuple(image.shape)}, but the model takes "
                f"floats of shape {self._given_shape}. Preprocess them to that, or give PIL images."
            )
        return resize(image.float(), self._preprocessing.input_size[1:]), self.labels[index]


class FlooredCenterCrop(CenterCrop):
    """The centre crop of transformers. torchvision's rounds its offset to the even pixel."""

    def forward(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))


def evaluation_transform(preprocessing: Preprocessing, floors_crop: bool = False) -> Transform:
    transform = create_transform(**asdict(preprocessing))
    for index, step in enumerate(transform.transforms):
        if floors_crop and type(step) is CenterCrop:
            transform.transforms[index] = FlooredCenterCrop(step.size)
    return transform


def resize(images: Tensor, size: Sequence[int]) -> Tensor:
    """Preprocessed images at another height and width."""
    return functional.resize(images, list(size), InterpolationMode.BICUBIC)


@dataclass(frozen=True, slots=True)
class Member:
    """The place of a file's bytes in an archive."""

    archive: Path
    offset: int
    size_bytes: int
    # A temporary archive's folder, which lasts as long as any member does.
    scratch: object = field(default=None, compare=False)

    def content(self) -> io.BytesIO:
        with self.archive.open("rb") as file:
            file.seek(self.offset)
            return io.BytesIO(file.read(self.size_bytes))


def read_image(path: Path, member: Member | None = None) -> Image.Image:
    """The decoded image, turned the way that a viewer shows it. Of a `member`, `path` is only the name."""
    try:
        with _own_pixel_limit(), Image.open(member.content() if member else path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT} times as long as the other")
            image.load()
            return _eight_bit(ImageOps.exif_transpose(image))
    except UnidentifiedImageError as error:
        raise InputError(f"Cannot read the image {path}: Pillow does not know its format.") from error
    # Each of Pillow's decoders fails on a damaged file in a way of its own.
    except Exception as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the image {path}: {cause}.") from error


@contextmanager
def _own_pixel_limit() -> Iterator[None]:
    """Pillow's is below a 200-megapixel phone's. It refuses at twice the setting, and warns from there."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


def _plain(image: Image.Image, channels: int) -> Image.Image:
    """Alpha is dropped, as timm and torchvision drop it in training."""
    image = image.convert("RGBA") if image.mode == "P" else _eight_bit(image)
    return image.convert("L" if channels == 1 else "RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep values, which turns nearly every pixel white or black."""
    if not image.mode.startswith(("I", "F")):
        return image
    pixels = np.asarray(image)
    white = 1.0 if image.mode == "F" else 2**16 - 1
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise InputError(f"An image of mode {image.mode} must have values from 0 to {white:g}. Rescale it.")
    scaled = (pixels * 255).round() if image.mode == "F" else pixels >> 8
    return Image.fromarray(scaled.astype(np.uint8))
