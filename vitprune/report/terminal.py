"""Notes and progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from rich import progress as bars
from rich.console import Console
from rich.control import Control
from rich.progress_bar import ProgressBar
from rich.segment import ControlType
from rich.table import Table
from rich.text import Text

from vitprune.core.progress import Progress
from vitprune.core.stopwatch import Stopwatch
from vitprune.core.text import printable

# A bar appears only for a job that takes this long. In a log file, it is a new line now and then.
BAR_DELAY_SECONDS = 1.0
REDRAW_SECONDS, LOGGED_REDRAW_SECONDS = 0.2, 15.0
LOGGED_RUN_SECONDS = 60.0
# One step of a task can take minutes, and the time left is estimated from the steps in this period.
PACE_SECONDS = 3_600


class TerminalProgress(Progress):
    """Draws a bar for each long job, or one bar for the whole of a run that has a time limit."""

    def __init__(self, always_live: bool = False) -> None:
        self._console = Console(stderr=True, force_terminal=always_live or None, highlight=False)
        # A thread that redraws by itself would disturb the timings.
        self._bars = bars.Progress(
            bars.TextColumn("{task.description:<28}", markup=False),
            bars.TaskProgressColumn(),
            bars.BarColumn(24),
            bars.TimeElapsedColumn(),
            "spent,",
            bars.TimeRemainingColumn(compact=True),
            "left",
            console=self._console,
            auto_refresh=False,
            speed_estimate_period=PACE_SECONDS,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._watch = Stopwatch()
        self._run: tuple[float, float] | None = None
        self._run_due, self._shows_run = 0.0, False

    def time_left(self, seconds: float) -> None:
        self._erase_run()
        self._run = (self._watch.seconds, seconds) if seconds else None

    def note(self, text: str) -> None:
        self._erase_run()
        self._console.out(printable(text))

    def figures(self, text: str) -> None:
        self._erase_run()
        self._console.out(text)

    def task(self, title: str, total: int) -> AbstractContextManager[Callable[[int], object]]:
        if not self._run:
            return self._own_bar(title, total)
        self._draw_run(title)
        return nullcontext(lambda _: self._draw_run(title))

    def _draw_run(self, title: str) -> None:
        assert self._run
        (started, seconds), now, is_live = self._run, self._watch.seconds, self._console.is_terminal
        if now < self._run_due:
            return
        self._run_due = now + (REDRAW_SECONDS if is_live else LOGGED_RUN_SECONDS)
        line = Table.grid(padding=(0, 1))
        minutes, rest = divmod(int(max(started + seconds - now, 0)), 60)
        bar = ProgressBar(seconds, now - started, width=24)
        line.add_row(bar, f"up to {minutes}:{rest:02} left", Text(printable(title), no_wrap=True))
        self._erase_run()
        self._console.print(line)
        self._shows_run = is_live

    def _erase_run(self) -> None:
        if self._shows_run:
            self._console.control(Control.move(y=-1), Control((ControlType.ERASE_IN_LINE, 2)))
        self._shows_run = False

    @contextmanager
    def _own_bar(self, title: str, total: int) -> Iterator[Callable[[int], object]]:
        identifier = self._bars.add_task(printable(title), total=total, visible=False)
        task, is_live = self._bars.tasks[-1], self._console.is_terminal
        due = self._watch.seconds + (BAR_DELAY_SECONDS if is_live else LOGGED_REDRAW_SECONDS)

        def advance(steps: int) -> None:
            nonlocal due
            self._bars.advance(identifier, min(steps, total - task.completed))
            if self._watch.seconds >= due:
                due = self._watch.seconds + (REDRAW_SECONDS if is_live else LOGGED_REDRAW_SECONDS)
                self._redraw(task) if is_live else self._print(task)

        try:
            yield advance
        finally:
            self._bars.remove_task(identifier)
            if self._bars.live.is_started:
                self._bars.refresh() if self._bars.tasks else self._bars.stop()
            if (task.elapsed or 0) >= BAR_DELAY_SECONDS:
                self._print(task)

    def _redraw(self, task: bars.Task) -> None:
        task.visible = True
        self._bars.start()
        self._bars.refresh()

    def _print(self, task: bars.Task) -> None:
        task.visible = True
        self._console.print(self._bars.make_tasks_table([task]))
