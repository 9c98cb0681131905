"""What `changes.json` holds: where the pruned model differs most from the dense one, on the test images."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClassChange:
    """Without labels, an image's class is the one that the dense model picks."""

    label: str
    images: int
    dense_accuracy: float
    pruned_accuracy: float


@dataclass(frozen=True)
class Answer:
    label: str
    probability: float


@dataclass(frozen=True)
class ImageChange:
    """`divergence` is the task's own: in nats for a classifier, which alone gives answers."""

    name: str
    divergence: float
    jpeg_base64: str
    label: str | None = None
    dense: Answer | None = None
    pruned: Answer | None = None


@dataclass(frozen=True)
class Changes:
    """The greatest change comes first."""

    classes: tuple[ClassChange, ...]
    images: tuple[ImageChange, ...]
