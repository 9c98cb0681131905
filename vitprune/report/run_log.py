"""The record of a run: its notes, and its curves and pictures in TensorBoard."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from vitprune.core.progress import Progress
from vitprune.report.events import EventFile


class RunLog(Progress):
    """Records what it is told, and passes all of it on to the caller's `Progress`.

    A search toward another target sets a `tag_prefix`, so that it has curves of its own.
    """

    def __init__(self, caller: Progress, name: str = "") -> None:
        self.notes: list[str] = []
        self.tag_prefix = ""
        self._caller, self._name = caller, name
        self._writer: EventFile | None = None
        self._offset: dict[str, int] = {}
        self._last_step: dict[str, int] = {}
        self._searchers: dict[str, RunLog] = {}
        self._folder: Path | None = None

    def open_tensorboard(self, folder: Path) -> None:
        self._folder, self._writer = folder, EventFile(folder)

    def of_searcher(self, name: str) -> "RunLog":
        """Returns a searcher's own log.

        TensorBoard gives each folder a colour, and draws equal tags together.
        """
        if name not in self._searchers:
            self._searchers[name] = own = RunLog(self._caller, f"{name}/")
            own.notes = self.notes
            if self._folder:
                own.open_tensorboard(self._folder / re.sub(r"[^\w.-]", "-", name))
        self._searchers[name].tag_prefix = self.tag_prefix
        return self._searchers[name]

    def note(self, text: str) -> None:
        self.notes.append(text)
        self._caller.note(text)

    def figures(self, text: str) -> None:
        self._caller.figures(text)

    def time_left(self, seconds: float) -> None:
        self._caller.time_left(seconds)

    def task(self, title: str, total: int) -> AbstractContextManager[Callable[[int], object]]:
        return self._caller.task(title, total)

    def scalar(self, tag: str, value: float, step: int) -> None:
        tag = self.tag_prefix + tag
        # A stage that runs again carries its curves on, or they would double back on themselves.
        if step + self._offset.get(tag, 0) < self._last_step.get(tag, 0):
            self._offset[tag] = self._last_step[tag]
        self._last_step[tag] = step + self._offset.get(tag, 0)
        self._caller.scalar(self._name + tag, value, self._last_step[tag])
        if self._writer:
            self._writer.add_scalar(tag, value, self._last_step[tag])

    def hyperparameters(self, values: Mapping[str, object], metrics: Sequence[str]) -> None:
        """A row under TensorBoard's HParams, with the last points of the curves `metrics`."""
        if self._writer:
            self._writer.add_hyperparameters(values, metrics)

    def picture(self, tag: str, figure: Figure) -> None:
        if self._writer:
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            self._writer.add_picture(tag, np.asarray(canvas.buffer_rgba())[..., :3])
