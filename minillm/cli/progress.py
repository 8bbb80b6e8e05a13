"""The progress bar of every command that makes its user wait."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn


class Bars:
    """Call it with (name, done, total). It draws a bar on stderr, or a line each tenth if that is a log."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._bar: Progress | None = None
        self._shown = "", -1

    def __call__(self, name: str, done: int, total: int) -> None:
        if not self._console.is_interactive:
            if self._shown != (state := (name, 10 * done // max(total, 1))):
                self._console.print(f"{name}: {done}/{total}")
            self._shown = state
            return
        if self._bar is None or self._bar.tasks[0].description != name:
            self.close()
            columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
            # Each redraw takes the interpreter from the work, so there are few.
            self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
            self._bar.add_task(name, total=total)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)
        if done >= total:
            self.close()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
