"""What makes a stopped run safe to continue."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from vitprune.core.errors import InputError
from vitprune.outputs.journal import Journal

T = TypeVar("T")


def check_same_inputs(digest: str | None, inputs_digest: str) -> None:
    """A result of an older release has no digest."""
    if digest not in (None, inputs_digest):
        raise InputError(
            "The run in --out began with other weights, images or classes than these. "
            "Put those back, or choose a new --out."
        )


def settled_effort(journal: Journal, inputs_digest: str, kind: type[T], choose: Callable[[], T]) -> T:
    """The image counts that the run began with. They follow the pace, which differs from start to start."""
    digest = torch.tensor(list(inputs_digest.encode()), dtype=torch.uint8)
    check_same_inputs(
        bytes(journal.once("inputs", lambda: {"digest": digest})["digest"].tolist()).decode(), inputs_digest
    )
    fields = journal.once(
        "effort", lambda: {name: torch.from_numpy(np.array(each)) for name, each in vars(choose()).items()}
    )
    values: dict[str, Any] = {name: each.item() for name, each in fields.items()}
    return kind(**values)
