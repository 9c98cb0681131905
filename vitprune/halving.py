"""The choice among finalists by successive halving, after Jamieson and Talwalkar.

The repair ranks unlike levers wrongly: a lower resolution gains the most from finetuning.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from vitprune.core.progress import Deadline

T = TypeVar("T")


def halve(finalists: Sequence[T], train: Callable[[T, int, Deadline], float], deadline: Deadline) -> T:
    """The last one left. `train` goes on with a finalist in a round, and returns its error.

    The rounds share the time equally, and so do the finalists within a round.
    """
    rounds = math.ceil(math.log2(len(finalists)))
    for number in range(rounds):
        seconds = deadline.seconds_left / (rounds - number) / len(finalists)
        errors = [train(each, number, Deadline.after(seconds)) for each in finalists]
        order = sorted(range(len(finalists)), key=errors.__getitem__)
        finalists = [finalists[index] for index in order[: math.ceil(len(finalists) / 2)]]
    return finalists[0]
