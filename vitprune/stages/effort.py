"""How many images each step of a run works on."""

from dataclasses import dataclass

import numpy as np

from vitprune.core.profile import Layout


@dataclass(frozen=True)
class Effort:
    """Upper bounds; a split that has fewer images is used whole."""

    quick_images: int
    stand_in_images: int
    repair_images: int
    selection_images: int = 2_000
    lesson_images: int = 50_000


def choose_effort(layout: Layout) -> Effort:
    """Bounds the activations that are kept, so that memory depends on neither the model nor the data."""
    values_per_image = layout.blocks[0].tokens * layout.blocks[0].width

    def images(values: float, least: int, most: int) -> int:
        return int(np.clip(values / values_per_image, least, most))

    return Effort(
        quick_images=images(4e6, 32, 256),
        stand_in_images=images(12e6, 64, 1_024),
        repair_images=images(40e6, 128, 4_096),
    )
