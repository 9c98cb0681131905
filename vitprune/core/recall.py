"""Each class's recall under both models. An overall figure hides the loss of a rare class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitprune.core.changes import ClassChange
from vitprune.core.intervals import images_to_tell, paired_interval

# A class has collapsed if less than this share of its recall is left.
COLLAPSED_SHARE = 0.5
CLASSES_NAMED = 3


@dataclass(frozen=True)
class Recalls:
    """Counts for each class: its images, the dense model's hits, and the images lost and gained."""

    images: NDArray[Any]
    hits: NDArray[Any]
    lost: NDArray[Any]
    gained: NDArray[Any]

    @classmethod
    def of(cls, classes: Any, dense_correct: Any, pruned_correct: Any) -> "Recalls":
        marks = (None, dense_correct, dense_correct > pruned_correct, pruned_correct > dense_correct)
        return cls(*(np.bincount(classes, each).astype(int) for each in marks))

    @property
    def drop_points(self) -> NDArray[Any]:
        """The points lost; minus infinity for a class without images."""
        return np.where(self.images, 100 * (self.lost - self.gained) / np.maximum(self.images, 1), -np.inf)

    def change(self, index: int, labels: Sequence[str]) -> ClassChange:
        images, hits = int(self.images[index]), int(self.hits[index])
        after = hits - int(self.lost[index] - self.gained[index])
        return ClassChange(_name(index, labels), images, 100 * hits / images, 100 * after / images)

    def worst(self, labels: Sequence[str]) -> ClassChange:
        return self.change(int(np.lexsort((self.images, self.drop_points))[-1]), labels)

    def warnings(self, labels: Sequence[str], has_labels: bool, limit: float | None) -> Iterator[str]:
        after = self.hits - self.lost + self.gained
        places = np.flatnonzero(after < COLLAPSED_SHARE * self.hits).tolist()
        if collapsed := sorted(places, key=lambda index: -self.lost[index]):
            named = [
                f"{_name(index, labels)} ({self.hits[index]} right before and {after[index]} now)"
                for index in collapsed[:CLASSES_NAMED]
            ]
            yield f"{len(collapsed)} class(es) collapsed on the test images: {_listed(named, len(collapsed))}"
        tested = set(np.flatnonzero(self.images).tolist())
        if has_labels and (untested := [each for index, each in enumerate(labels) if index not in tested]):
            listed = _listed(untested[:CLASSES_NAMED], len(untested))
            yield f"{len(untested)} class(es) have no test image, so a loss would not show: {listed}"
        if limit is None:
            return
        interval = cache(paired_interval)
        bounds = [interval(self.lost[each], self.gained[each], self.images[each]) for each in tested]
        unsure = sum(each.low <= limit < each.high for each in bounds)
        if unsure and not any(each.low > limit for each in bounds):
            yield (
                f"Not sure: {unsure} class(es) have too few test images to tell, for their 95% intervals "
                f"reach past the limit of {limit:g} points. Even with no loss, a class needs "
                f"{_least_images(limit)}."
            )


def _least_images(limit: float) -> str:
    needed = images_to_tell(paired_interval(0, 0, 1), limit, 1, (0, 0))
    return f"{needed:,}" if needed else "a higher limit"


def _name(index: int, labels: Sequence[str]) -> str:
    return labels[index] if index < len(labels) else str(index)


def _listed(names: Sequence[str], count: int) -> str:
    return ", ".join(names) + (", ..." if count > len(names) else ".")
