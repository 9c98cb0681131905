"""The three splits of a run."""

import hashlib
from dataclasses import replace
from typing import Any

from vitprune.core.config import Config
from vitprune.core.progress import Progress
from vitprune.inputs.checking import Stream
from vitprune.inputs.datasets import read_dataset, read_digits
from vitprune.inputs.images import ImageSet
from vitprune.inputs.labels import LabelFormat
from vitprune.inputs.sources import list_images
from vitprune.inputs.splits import Splits
from vitprune.inputs.tensors import TensorSet
from vitprune.workload import Workload

DIGESTED_IMAGES = 16


def open_splits(config: Config, progress: Progress, label_format: LabelFormat, dataset: Any = None) -> Splits:
    if dataset is not None:
        return (
            dataset
            if isinstance(dataset, Splits)
            else read_dataset(dataset, has_vectors=label_format.has_vectors)
        )
    splits = list_images(config.data, progress, label_format).split() if config.data else read_digits()
    _note_repeats(splits, progress)
    return splits


def read_splits(config: Config, progress: Progress, label_format: LabelFormat = LabelFormat()) -> Splits:
    """The splits, with every test image checked, however large the data."""
    splits = open_splits(config, progress, label_format)
    places = _check_test(splits, progress)
    return splits if places is None else replace(splits, test=[splits.test[place] for place in places])


def with_checked_test(workload: Workload, progress: Progress) -> Workload:
    """The workload without the damaged test images of a large data set, which are not read at the start."""
    indices = _check_test(workload.splits, progress)
    if indices is None or not isinstance(workload.test, ImageSet):
        return workload
    return replace(workload, test=workload.test.only(indices))


def _check_test(splits: Splits, progress: Progress) -> list[int] | None:
    """The places of the readable test images, or None if all were checked at the start."""
    if not isinstance(splits.test, Stream):
        return None
    places = splits.test.readable_places()
    _note_repeats(splits, progress, "Of the images read so far, ")
    return places


def _note_repeats(splits: Splits, progress: Progress, opening: str = "") -> None:
    if repeats := splits.repeats():
        progress.note(
            f"{opening}{len(repeats)} image(s) stand in two splits, such as {repeats[0][0].name} and "
            f"{repeats[0][1].name}. That inflates the measured accuracy: remove the copies."
        )


def steady_pixels(images: ImageSet | TensorSet) -> bytes:
    """The first few images as the model gets them; none if they are augmented at random."""
    once, again = (images.batch(DIGESTED_IMAGES).detach().cpu().numpy().tobytes() for _ in range(2))
    return once if once == again else b""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
