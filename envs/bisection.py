"""Binary search, for many episodes at once."""

from collections.abc import Callable

import numpy as np

from vitprune.core.plan import Masks


def bisect(lies_beyond: Callable[[np.ndarray], Masks], shape: tuple[int, ...], count: int) -> np.ndarray:
    """For each entry of `shape`, the first of `count` indices where `lies_beyond` fails, or else the last."""
    low, high = np.zeros(shape, dtype=int), np.full(shape, count - 1)
    while (low < high).any():
        middle = (low + high) // 2
        goes_on = lies_beyond(middle) & (low < high)
        low, high = np.where(goes_on, middle + 1, low), np.where(goes_on, high, middle)
    return low
