"""What makes a stopped run safe to continue."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from vitprune.core.errors import InputError
from vitprune.outputs.journal import Journal
from vitprune.stages.effort import Effort
from vitprune.stages.load import Workload


def settled_effort(journal: Journal, workload: Workload, choose: Callable[[], Effort]) -> Effort:
    """The image counts that the run began with. They follow the pace, which differs from start to start."""
    inputs = {
        "weights": workload.fingerprint,
        "images": workload.data_digest,
        "classes": ascii(workload.card.class_ids),
    }
    tensors = {name: torch.tensor(list(text.encode()), dtype=torch.uint8) for name, text in inputs.items()}
    for name, stored in journal.once("inputs", lambda: tensors).items():
        if not torch.equal(stored, tensors[name]):
            raise InputError(
                f"The run in --out began with other {name} than these. Put those back, or choose a new --out."
            )
    fields = journal.once(
        "effort", lambda: {name: torch.from_numpy(np.array(each)) for name, each in asdict(choose()).items()}
    )
    values: dict[str, Any] = {name: each.item() for name, each in fields.items()}
    return Effort(**values)
