"""The process-wide state that seeding and the libraries change, and that belongs to the caller."""

import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def preserved_state(*devices: str) -> Iterator[None]:
    """A context that restores every random generator and Optuna's log level. It starts no unused GPU."""
    uses_cuda = any(each.startswith("cuda") for each in devices) or torch.cuda.is_initialized()
    optuna = logging.getLogger("optuna")
    python_state, numpy_state, level = random.getstate(), np.random.get_state(), optuna.level
    with torch.random.fork_rng(devices=range(torch.cuda.device_count() if uses_cuda else 0)):
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            optuna.setLevel(level)
