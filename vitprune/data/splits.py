"""Three disjoint splits: calibration to fit on, selection to choose on, and test to report on."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np

from vitprune.core.digest import digest
from vitprune.core.errors import InputError
from vitprune.data.copies import originals
from vitprune.data.images import Example
from vitprune.data.tables import as_number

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
    With `is_ordered`, the data itself states their order.
    With `may_be_seen`, the test images were carved out of what are probably the model's training images.
    Without `holds_out_selection`, the same goes for the selection images alone.
    `with_copies` has the splits as they were before copies of earlier splits' images were left out.
    `arrangement` lists each split's files, for a resumed run to keep.
    """

    name: str
    class_ids: tuple[str, ...]
    calibration: Sequence[Example]
    selection: Sequence[Example]
    test: Sequence[Example]
    skipped: Sequence[str] = ()
    has_indices: bool = False
    unlabelled: Sequence[Example] = ()
    is_ordered: bool = False
    may_be_seen: bool = False
    holds_out_selection: bool = True
    with_copies: "Splits | None" = None
    arrangement: str = ""

    @property
    def parts(self) -> tuple[Sequence[Example], ...]:
        return self.calibration, self.selection, self.test

    @property
    def digest(self) -> str:
        """Of the labels and the pixels decoded so far; of a Dataset, which may augment, the labels alone."""
        listed = [
            [(each.digest, each.class_id and as_number(each.class_id)) for each in part]
            for part in (self.with_copies or self).parts
        ]
        listed += [[(each.digest, None) for each in self.unlabelled]] if self.unlabelled else []
        return digest(ascii(listed).encode())

    def repeats(self) -> tuple[set[int], ...]:
        """Returns, for each split, the places of the decoded images that are copies of an earlier split's."""
        places = [
            (split, place)
            for split, part in enumerate(self.parts)
            for place, each in enumerate(part)
            if each.digest
        ]
        firsts = copy_groups([self.parts[split][place] for split, place in places])
        found: tuple[set[int], ...] = set(), set(), set()
        for first, (split, place) in zip(firsts, places, strict=True):
            if places[first][0] != split:
                found[split].add(place)
        return found

    def mapped(self, change: Callable[[Example], Example]) -> "Splits":
        calibration, selection, test = (list(map(change, part)) for part in self.parts)
        unlabelled = list(map(change, self.unlabelled))
        return replace(self, calibration=calibration, selection=selection, test=test, unlabelled=unlabelled)


def copy_groups(examples: Sequence[Example]) -> list[int]:
    """For each image, the index of the earliest that has the same pixels or is a near copy; else its own."""
    near = originals([each.signature for each in examples], [each.class_id for each in examples])
    exact: dict[object, int] = {}
    return [exact.setdefault(each.digest or index, near[index]) for index, each in enumerate(examples)]


def distinct_indices(examples: Sequence[Example]) -> list[int]:
    return [index for index, first in enumerate(copy_groups(examples)) if first == index]


def make_splits(
    name: str,
    train: Sequence[T],
    val: Sequence[T] = (),
    test: Sequence[T] = (),
    groups: Callable[[Sequence[T]], Sequence[int]] = lambda examples: range(len(examples)),
) -> tuple[Sequence[T], ...]:
    """The given splits, with those that are missing carved out of the others.

    The order is the same under every seed, so that runs on the same data can be compared.
    `groups` gives each image the index of its group's first, and no group is divided.
    """
    if (count := len(train) + len(val) + len(test)) < MIN_IMAGES:
        raise InputError(
            f"--data {name} has {count} readable images; three splits need {MIN_IMAGES} at the least."
        )
    if train and val and test:
        splits = [train, val, test]
    elif train and val:
        # The model was trained on `train`, so choices are better made on a part of `val`.
        splits = [train, *_carve(val, [0.5], groups(val))]
    elif test and (train or val):
        splits = [*_carve(train or val, [0.75], groups(train or val)), test]
    else:
        splits = _carve(train or val or test, [0.6, 0.8], groups(train or val or test))
    if not all(splits):
        raise InputError(f"--data {name} has too few images in one split to share it in two. Add images.")
    return tuple([split[index] for index in _stratified_order(split)] for split in splits)


def _carve(examples: Sequence[T], cuts: list[float], firsts: Sequence[int]) -> list[Sequence[T]]:
    members = defaultdict(list)
    for first, example in zip(firsts, examples, strict=True):
        members[first].append(example)
    groups = list(members.values())
    ordered = [groups[index] for index in _stratified_order([each[0] for each in groups])]
    ends = [round(cut * len(ordered)) for cut in cuts]
    parts = (ordered[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True))
    return [[example for group in part for example in group] for part in parts]


def _stratified_order(examples: Sequence[T]) -> list[int]:
    """A shuffle that spreads each class evenly from the first place to the last."""
    rng = np.random.default_rng(0)
    members = defaultdict(list)
    for index, example in enumerate(examples):
        members[example.class_id].append(index)
    place = np.empty(len(examples))
    for indices in members.values():
        place[indices] = (rng.permutation(len(indices)) + rng.random()) / len(indices)
    return place.argsort().tolist()
