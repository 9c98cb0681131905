"""The test split's classes and images on which the pruned model differs most from the dense one."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np
from PIL import Image
from torch.utils.data import Subset

from vitprune.core.changes import Answer, Changes, ClassChange, ImageChange
from vitprune.core.recall import Recalls
from vitprune.data.images import ImageSet
from vitprune.data.labels import NO_LABEL
from vitprune.pruning.batches import run_over
from vitprune.pruning.metrics import Score
from vitprune.pruning.tasks import CLASSIFICATION
from vitprune.runtimes.base import Engine

MAX_CLASSES, MAX_IMAGES = 10, 12
THUMBNAIL_SIZE = (128, 128)
# The split, the class and the file. The rest would give away the layout of the user's disk.
NAME_PARTS = 3


@dataclass(frozen=True)
class Tested:
    """A model, the test images as it takes them, its score on them, and the batch size behind that score."""

    engine: Engine
    images: ImageSet
    score: Score
    batch_size: int


def find_changes(dense: Tested, pruned: Tested, classes: Sequence[int], labels: tuple[str, ...]) -> Changes:
    """The greatest changes. `classes` has each image's class; other tasks have neither those nor `labels`."""
    divergences = np.nan_to_num(pruned.score.divergences)
    indices = np.argsort(-divergences, kind="stable")[:MAX_IMAGES].tolist()
    images = [_image_change(dense.images, index, float(divergences[index]), labels) for index in indices]
    if not labels:
        return Changes((), tuple(images))
    answers = zip(images, _answers(dense, indices, labels), _answers(pruned, indices, labels), strict=True)
    return Changes(
        _class_changes(dense.score, pruned.score, classes, labels),
        tuple(replace(image, dense=before, pruned=after) for image, before, after in answers),
    )


def _class_changes(
    dense: Score, pruned: Score, classes: Sequence[int], labels: tuple[str, ...]
) -> tuple[ClassChange, ...]:
    """The classes by images gained or lost, since a class of one image changes by 100 points or by none."""
    recalls = Recalls.of(classes, dense.correct, pruned.correct)
    gains = recalls.gained - recalls.lost
    order = np.lexsort((gains, -abs(gains)))[:MAX_CLASSES]
    return tuple(recalls.change(index, labels) for index in order if gains[index])


def _image_change(images: ImageSet, index: int, divergence: float, labels: tuple[str, ...]) -> ImageChange:
    path, label = PurePath(images.name(index)), images.labels[index]
    name = "/".join(path.relative_to(path.anchor).parts[-NAME_PARTS:]) or f"test image {index}"
    shown = labels[label] if labels and label != NO_LABEL else None
    return ImageChange(name, divergence, _thumbnail(images.picture(index)), shown)


def _answers(model: Tested, indices: list[int], labels: tuple[str, ...]) -> list[Answer]:
    logits = run_over(model.engine, Subset(model.images, indices), "cpu", batch_size=model.batch_size)[0]
    probabilities, picks = CLASSIFICATION.canonical(logits).softmax(dim=1).nan_to_num().max(dim=1)
    return [
        Answer(labels[pick], share)
        for pick, share in zip(picks.tolist(), probabilities.tolist(), strict=True)
    ]


def _thumbnail(image: Image.Image) -> str:
    image.thumbnail(THUMBNAIL_SIZE)
    # Pillow would carry the file's comment over.
    image.info.clear()
    content = io.BytesIO()
    image.save(content, "JPEG", quality=85)
    return base64.b64encode(content.getvalue()).decode()
