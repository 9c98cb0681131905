"""Three disjoint splits: calibration to fit on, selection to choose on, and test to report on."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np

from vitprune.core.errors import InputError
from vitprune.inputs.images import Example

MIN_IMAGES = 5


class _Labelled(Protocol):
    @property
    def class_id(self) -> str | None: ...


T = TypeVar("T", bound=_Labelled)


@dataclass(frozen=True)
class Splits:
    """Any prefix of a split keeps its class proportions.

    `skipped` tells of each unreadable file. Of a large data set, it grows as the images are read.
    With `has_indices`, the `class_ids` are no names, though they may look like the model's.
    """

    name: str
    class_ids: tuple[str, ...]
    calibration: Sequence[Example]
    selection: Sequence[Example]
    test: Sequence[Example]
    skipped: Sequence[str] = ()
    has_indices: bool = False

    @property
    def parts(self) -> tuple[Sequence[Example], ...]:
        return self.calibration, self.selection, self.test

    @property
    def digest(self) -> str:
        """Of the labels and the pixels decoded so far; of a Dataset, which may augment, the labels alone."""
        listed = [[(each.digest, each.class_id) for each in part] for part in self.parts]
        return hashlib.sha256(ascii(listed).encode()).hexdigest()[:16]

    def repeats(self) -> list[tuple[Example, Example]]:
        """Each image whose pixels stand in an earlier split as well, after that one."""
        earlier: dict[str, Example] = {}
        pairs = []
        for part in self.parts:
            pairs += [(earlier[each.digest], each) for each in part if each.digest in earlier]
            earlier |= {each.digest: each for each in part if each.digest}
        return pairs

    def mapped(self, change: Callable[[Example], Example]) -> "Splits":
        calibration, selection, test = (list(map(change, part)) for part in self.parts)
        return replace(self, calibration=calibration, selection=selection, test=test)


def make_splits(
    name: str, train: Sequence[T], val: Sequence[T] = (), test: Sequence[T] = ()
) -> tuple[Sequence[T], ...]:
    """The given splits, with those that are missing carved out of the others.

    The order is the same under every seed, so that runs on the same data can be compared.
    """
    if (count := len(train) + len(val) + len(test)) < MIN_IMAGES:
        raise InputError(
            f"--data {name} has {count} readable images; three splits need {MIN_IMAGES} at the least."
        )
    if train and val and test:
        splits = [train, val, test]
    elif train and val:
        # The model was trained on `train`, so choices are better made on a part of `val`.
        splits = [train, *_carve(val, [0.5])]
    elif test and (train or val):
        splits = [*_carve(train or val, [0.75]), test]
    else:
        splits = _carve(train or val or test, [0.6, 0.8])
    if not all(splits):
        raise InputError(f"--data {name} has too few images in one split to share it in two. Add images.")
    return tuple(_stratified(split) for split in splits)


def _carve(examples: Sequence[T], cuts: list[float]) -> list[Sequence[T]]:
    ordered = _stratified(examples)
    ends = [round(cut * len(ordered)) for cut in cuts]
    return [ordered[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


def _stratified(examples: Sequence[T]) -> list[T]:
    """A shuffle that spreads each class evenly from the first place to the last."""
    rng = np.random.default_rng(0)
    members = defaultdict(list)
    for index, example in enumerate(examples):
        members[example.class_id].append(index)
    place = np.empty(len(examples))
    for indices in members.values():
        place[indices] = (rng.permutation(len(indices)) + rng.random()) / len(indices)
    return [examples[index] for index in place.argsort()]
