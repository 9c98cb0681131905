"""From image files to the tensors that a model takes."""

import copy
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import InterpolationMode, functional

from vitprune.core.card import ModelCard, Preprocessing, TaskName
from vitprune.core.digest import digest
from vitprune.core.errors import InputError, first_line
from vitprune.core.limits import MAX_ASPECT
from vitprune.core.predict_script import LEAST_PEAK, MAX_PIXELS, eight_bit, is_deep, pixel_limit, preprocess
from vitprune.data.copies import Signature
from vitprune.data.labels import LabelFormat

Transform = Callable[[Any], Any]
# The least and the greatest value of an image of over 8 bits, and the value of white in its format.
DeepRange = tuple[float, float, float]


@dataclass(frozen=True)
class Example:
    """An image that is read when it is needed. A tensor counts as already preprocessed.

    One that comes from a file has its path as `name` and, once it was decoded, a `digest` of its pixels
    and a `signature` that its near copies share. One of over 8 bits also has its `deep_range`.
    """

    read: Callable[[], Image.Image | Tensor]
    class_id: str | None = None
    name: str = ""
    digest: str = ""
    signature: Signature | None = None
    deep_range: DeepRange | None = None

    def transformed(self, transform: Transform, channels: int) -> "Example":
        """Returns the example behind a user's transform, which gets deep values and a fourth channel."""

        def read() -> Tensor:
            image = self.read()
            if isinstance(image, Image.Image) and channels in (1, 3) and not is_deep(image):
                image = eight_bit(image, {"input_size": (channels,)})
            pixels = transform(image)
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
        self._settings = asdict(preprocessing)
        self._transform: Transform | None = None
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
        other._preprocessing, other._settings = preprocessing, asdict(preprocessing)
        return other

    def transformed_by(self, transform: Transform) -> "ImageSet":
        """Returns the same 8-bit images, with `transform` in place of their resize and normalisation."""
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

    def example(self, index: int) -> Example:
        return self._examples[index]

    def name(self, index: int) -> str:
        return self._examples[index].name

    def picture(self, index: int) -> Image.Image:
        """For people to look at. A tensor's normalisation is unknown, so its own range stands in."""
        image = self._examples[index].read()
        if isinstance(image, Tensor):
            pixels = image.detach().float().cpu().nan_to_num()[: 3 if len(image) >= 3 else 1]
            image = functional.to_pil_image((pixels - pixels.min()) / (pixels.max() - pixels.min() + 1e-12))
        return eight_bit(comparable(image), {"input_size": (3,)})

    def batch(self, size: int) -> Tensor:
        """The first images, repeated if there are too few."""
        return torch.stack([self[index % len(self)][0] for index in range(size)])

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        image = self._examples[index].read()
        if isinstance(image, Image.Image):
            try:
                image = eight_bit(image, self._settings)
            except ValueError as error:
                raise InputError(f"Cannot use the image {self.name(index)}: {error}. Rescale it.") from error
            if self._transform:
                return self._transform(image), self.labels[index]
            return torch.from_numpy(preprocess(image, self._settings, self._floors_crop)), self.labels[index]
        if tuple(image.shape) != self._given_shape or not image.is_floating_point():
            raise InputError(
                f"The data gives {image.dtype} tensors of shape {tuple(image.shape)}, but the model takes "
                f"floats of shape {self._given_shape}. Preprocess them to that, or give PIL images."
            )
        return resize(image.float(), self._preprocessing.input_size[1:]), self.labels[index]


def evaluation_transform(preprocessing: Preprocessing, floors_crop: bool = False) -> Transform:
    """Returns the function from an image to its tensor. It is the very code that `predict.py` runs."""
    settings = asdict(preprocessing)
    return lambda image: torch.from_numpy(preprocess(eight_bit(image, settings), settings, floors_crop))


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
        with pixel_limit(), Image.open(member.content() if member else path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            if max(image.size) > MAX_ASPECT * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT} times as long as the other")
            image.load()
            return ImageOps.exif_transpose(image)
    except UnidentifiedImageError as error:
        raise InputError(f"Cannot read the image {path}: Pillow does not know its format.") from error
    # Each of Pillow's decoders fails on a damaged file in a way of its own.
    except Exception as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read the image {path}: {cause}.") from error


def deep_range(image: Image.Image | Tensor) -> DeepRange | None:
    if isinstance(image, Tensor) or not is_deep(image):
        return None
    values = np.asarray(image)
    return float(values.min()), float(values.max()), 1.0 if image.mode == "F" else 2.0**16 - 1


def comparable(image: Image.Image) -> Image.Image:
    """Returns an 8-bit image for finding copies. A dim deep one is brightened, or all such would be black."""
    if not (found := deep_range(image)):
        return image
    low, peak, white = found
    is_usual = low >= 0 and LEAST_PEAK * white <= peak <= white
    return eight_bit(
        image, {"input_size": (1,), "white_level": None if is_usual else peak if peak > 0 else white}
    )


def check_deep_range(examples: Iterable[Example], white_level: float | None, is_new_run: bool = True) -> None:
    """Refuses deep images that would turn out nearly black or white, as 12 bits in a 16-bit file do."""
    if not (deep := [each for each in examples if each.deep_range]):
        return
    lows, peaks, whites = np.array([each.deep_range for each in deep]).T
    low, peak, white = lows.min(), peaks.max(), whites.max()
    found = f"The {'float' if white == 1 else '16-bit or 32-bit'} images have values from {low:g} to {peak:g}"
    found += f", such as {name}." if (name := deep[peaks.argmax()].name) else "."
    if not 0 <= low <= peak < np.inf:
        raise InputError(f"{found} Rescale them to start at 0, or pass a transform to vitprune.compress.")
    if not white_level and peak and not LEAST_PEAK * white <= peak <= white:
        if not is_new_run:
            raise InputError(f"{found} This run's model takes {white:g} for white. Rescale them.")
        likely = 2 ** max(int(peak).bit_length(), 1) - 1 if peak > 1 else peak
        raise InputError(
            f"{found} Give the value that was white in training, such as --white-level {likely:g}, "
            f"or --white-level {white:g} for the format's own."
        )
