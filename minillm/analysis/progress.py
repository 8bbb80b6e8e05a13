"""Showing how far a long call has come."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager

from rich import progress as rich_progress
from rich.console import Console

from minillm.analysis.options.common import Progress


class Bars:
    """Call it with (stage, done, total). It writes to stderr.

    A terminal gets a bar, and a notebook a line that rewrites itself. A log gets a line each tenth, if `in_logs`.
    """

    def __init__(self, in_logs: bool) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._in_logs = in_logs
        self._bar: rich_progress.Progress | None = None
        self._last_shown = ("", -1)
        self._is_line_open = False

    def __call__(self, stage: str, done: int, total: int) -> None:
        if self._console.is_jupyter:  # There rich's bars would need ipywidgets.
            self._rewrite_line(stage, done, total)
        elif self._console.is_interactive:
            self._draw_bar(stage, done, total)
        elif self._in_logs and self._has_moved(stage, 10 * done // max(total, 1)):
            print(f"{stage}: {done}/{total}", file=sys.stderr, flush=True)
        if done >= total:
            self.close()

    def note(self, text: str) -> None:
        """Write a line between two stages, wherever their progress shows."""
        if self._console.is_jupyter or self._console.is_interactive or self._in_logs:
            self.close()
            print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        if self._is_line_open:
            print(file=sys.stderr, flush=True)
        self._bar = None
        self._is_line_open = False

    def _has_moved(self, stage: str, step: int) -> bool:
        has_moved = self._last_shown != (stage, step)
        self._last_shown = (stage, step)
        return has_moved

    def _rewrite_line(self, stage: str, done: int, total: int) -> None:
        if stage != self._last_shown[0]:
            self.close()
        if self._has_moved(stage, 100 * done // max(total, 1)):
            print(f"\r{stage}: {done}/{total}", end="", file=sys.stderr, flush=True)
            self._is_line_open = True

    def _draw_bar(self, stage: str, done: int, total: int) -> None:
        if self._bar is None or self._bar.tasks[0].description != stage:
            self.close()
            self._bar = rich_progress.Progress(
                rich_progress.SpinnerColumn(),
                "{task.description}",
                rich_progress.BarColumn(),
                rich_progress.MofNCompleteColumn(),
                rich_progress.TimeElapsedColumn(),
                console=self._console,
                refresh_per_second=2,  # Each redraw takes the interpreter from the work, so there are few.
                redirect_stdout=sys.stdout.isatty(),  # Otherwise what the caller prints would miss its pipe.
            )
            self._bar.add_task(stage, total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)


@contextmanager
def reporting(progress: bool | Progress | None) -> Iterator[Progress]:
    """The function that a call's `progress` keyword stands for. A bar that is still open ends with the block."""
    if callable(progress):
        yield progress
    elif progress is False:
        yield lambda stage, done, total: None
    else:
        with closing(Bars(in_logs=progress is True)) as bars:
            yield bars
