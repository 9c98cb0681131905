"""The three splits of a run."""

import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from vitprune.core.config import Config
from vitprune.core.errors import InputError
from vitprune.core.progress import Progress
from vitprune.core.text import storable
from vitprune.data.checking import FILES_NAMED, ImageFile, Inspector, Stream
from vitprune.data.datasets import read_dataset, read_digits
from vitprune.data.folders import LISTED_EXTENSIONS, files_under
from vitprune.data.images import Example, ImageSet
from vitprune.data.labels import LabelFormat
from vitprune.data.sources import list_images
from vitprune.data.splits import Splits, copy_groups, distinct_indices
from vitprune.data.tensors import TensorSet
from vitprune.store.journal import ARRANGEMENT, recall_text
from vitprune.workload import Workload

DIGESTED_IMAGES = 16
MAX_UNLABELLED = 50_000


def open_splits(config: Config, progress: Progress, label_format: LabelFormat, dataset: Any = None) -> Splits:
    if dataset is not None:
        return (
            dataset
            if isinstance(dataset, Splits)
            else read_dataset(dataset, has_vectors=label_format.has_vectors)
        )
    if not config.data:
        return read_digits()
    earlier = config.resume and config.out and recall_text(config.out, ARRANGEMENT)
    splits = list_images(config.data, progress, label_format).split(earlier or "")
    if isinstance(splits.test, Stream):
        return splits
    selection, test = (
        [part[index] for index in _distinct(part, name, progress)]
        for name, part in (("validation", splits.selection), ("test", splits.test))
    )
    splits = replace(splits, selection=selection, test=test)
    repeats = splits.repeats()
    selection, test = (
        [part[index] for index in _unseen(part, range(len(part)), copies, name, progress)]
        for name, part, copies in zip(("validation", "test"), splits.parts[1:], repeats[1:], strict=True)
    )
    return replace(splits, selection=selection, test=test, with_copies=splits)


def with_unlabelled(splits: Splits, config: Config, progress: Progress) -> Splits:
    """The splits with the images of `--unlabelled`, less any copy of an image that is scored."""
    if not (folder := config.unlabelled):
        return splits
    paths = files_under(folder, LISTED_EXTENSIONS) if folder.is_dir() else ()
    if not (files := [ImageFile(path, "train", None) for path in islice(paths, MAX_UNLABELLED)]):
        raise InputError(f"--unlabelled {folder} is no folder with images in it. Check the path.")
    inspector = Inspector(folder, progress, "--unlabelled")
    examples = list(map(inspector.example, inspector.filter_readable(files)))
    inspector.note_skipped()
    if isinstance(splits.test, Stream):
        splits.test.readable_places()
    scored = [each for part in (splits.selection, splits.test) for each in part if each.digest]
    firsts = copy_groups([*scored, *examples])[len(scored) :]
    kept = [each for each, first in zip(examples, firsts, strict=True) if first >= len(scored)]
    # A time limit takes only the first, which would else come from a few subfolders.
    random.Random(0).shuffle(kept)
    copies = (
        f"{len(examples) - len(kept):,} more are left out, as copies of validation or test images."
        if scored
        else "They were not compared with the validation and test images: make sure that none is there."
    )
    progress.note(f"Finetuning also takes up to {len(kept):,} unlabelled images. {copies}")
    return replace(splits, unlabelled=kept)


def read_splits(config: Config, progress: Progress, label_format: LabelFormat = LabelFormat()) -> Splits:
    """The splits, with every test image checked, however large the data."""
    splits = open_splits(config, progress, label_format)
    indices = _check_test(splits, config, progress)[0]
    return splits if indices is None else replace(splits, test=[splits.test[index] for index in indices])


def with_checked_test(workload: Workload, config: Config, progress: Progress) -> tuple[Workload, int]:
    """Returns the workload without the test images that cannot be read, for one may vanish during a run.

    It also returns the number of test images that are left out as copies of other splits' images.
    """
    splits, test = workload.splits, workload.test
    if not isinstance(test, ImageSet):
        return workload, 0
    indices, copies = _check_test(splits, config, progress)
    if indices is not None:
        return replace(workload, test=test.only(indices)), copies
    faults = {index: fault for index, each in enumerate(splits.test) if (fault := _fault(each))}
    if not faults:
        return workload, copies
    if 2 * len(faults) > len(test):
        raise InputError(
            f"{len(faults)} of the {len(test)} test images can no longer be read. "
            f"{next(iter(faults.values()))} Put them back, and add --resume."
        )
    named = " ".join(islice(faults.values(), FILES_NAMED))
    progress.note(f"Skipped {len(faults)} test image(s) that can no longer be read. {named}")
    return replace(
        workload,
        splits=replace(splits, skipped=[*splits.skipped, *faults.values()]),
        test=test.only([index for index in range(len(test)) if index not in faults]),
    ), copies


def _fault(example: Example) -> str | None:
    try:
        if example.digest:
            example.read()
    except InputError as error:
        return storable(str(error))
    return None


def _check_test(splits: Splits, config: Config, progress: Progress) -> tuple[list[int] | None, int]:
    """Returns the indices of a large data set's usable test images, and the number of copies left out.

    There are no indices where all the images were checked at the start.
    """
    if not isinstance(splits.test, Stream):
        return None, len((splits.with_copies or splits).test) - len(splits.test)
    indices = splits.test.readable_places()
    indices = [
        indices[each] for each in _distinct([splits.test[index] for index in indices], "test", progress)
    ]
    unseen = _unseen(splits.test, indices, splits.repeats()[2], "test", progress)
    return unseen, len(indices) - len(unseen)


def _distinct(examples: Sequence[Example], split: str, progress: Progress) -> list[int]:
    """A copy would narrow an interval, and add no evidence."""
    indices = distinct_indices(examples)
    if copies := sorted(set(range(len(examples))) - set(indices)):
        progress.note(
            f"{len(copies)} of the {len(examples)} {split} images duplicate another one of them, such as "
            f"{examples[copies[0]].name}. Each picture counts once."
        )
    return indices


def _unseen(
    examples: Sequence[Example], indices: Sequence[int], copies: set[int], split: str, progress: Progress
) -> list[int]:
    """Leaves out the copies of an earlier split's images, on which a model would do too well."""
    if not (left_out := sorted(copies.intersection(indices))):
        return list(indices)
    found = f"{len(left_out)} of the {len(indices)} {split} images are copies of training"
    found += " or validation" * (split == "test") + f" images, such as {examples[left_out[0]].name}."
    if len(left_out) == len(indices):
        raise InputError(f"In --data, {found} Put images there that the model has never seen.")
    progress.note(f"{found} They are left out.")
    return [index for index in indices if index not in copies]


def steady_pixels(images: ImageSet | TensorSet) -> bytes:
    """The first few images as the model gets them; none if they are augmented at random."""
    once, again = (images.batch(DIGESTED_IMAGES).detach().cpu().numpy().tobytes() for _ in range(2))
    return once if once == again else b""
