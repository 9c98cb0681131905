"""Notes and progress bars on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

from vitprune.core.progress import Progress
from vitprune.core.text import printable

BAR_FORMAT = "{desc:<28} {percentage:3.0f}%|{bar:24}| {elapsed} spent, {remaining} left"
# A bar appears only for a job that takes this long. In a log file, it is redrawn seldom.
BAR_DELAY_SECONDS = 1.0
REDRAW_SECONDS, LOGGED_REDRAW_SECONDS = 0.2, 15.0


class TerminalProgress(Progress):
    def __init__(self, always_live: bool = False) -> None:
        self._live = always_live or sys.stderr.isatty()

    def note(self, text: str) -> None:
        tqdm.write(printable(text), file=sys.stderr)

    def figures(self, text: str) -> None:
        tqdm.write(text, file=sys.stderr)

    @contextmanager
    def task(self, title: str, total: int) -> Iterator[Callable[[int], object]]:
        redraw = REDRAW_SECONDS if self._live else LOGGED_REDRAW_SECONDS
        with tqdm(
            desc=printable(title),
            total=total,
            bar_format=BAR_FORMAT,
            delay=BAR_DELAY_SECONDS,
            mininterval=redraw,
        ) as bar:
            yield lambda steps: bar.update(min(steps, total - bar.n))
