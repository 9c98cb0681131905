"""A TensorBoard event file.

torch's `SummaryWriter` writes from a thread, which answers a full disk with a traceback, and loses its
queue when the process is killed.
"""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from vitprune.core.storage import write_failure


class EventFile:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
        self._write(file_version="brain.Event:2")

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._write(summary=summary.scalar(tag, value), step=step)

    def add_picture(self, tag: str, pixels: np.ndarray) -> None:
        self._write(summary=summary.image(tag, pixels, dataformats="HWC"))

    def add_hyperparameters(self, values: Mapping[str, object], metrics: Sequence[str]) -> None:
        plain = {name: each if isinstance(each, int | float) else str(each) for name, each in values.items()}
        for part in summary.hparams(plain, dict.fromkeys(metrics)):
            self._write(summary=part)

    def _write(self, **fields: Any) -> None:
        try:
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            raise write_failure(self._path, error) from error
