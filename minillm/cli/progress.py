"""The progress bar of every command that makes its user wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from minillm.analysis.processes import is_leader


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int, int], None]]:
    """Give a function to call with (done, total). It draws a bar on stderr, or a line each tenth if that is a log."""
    console = Console(stderr=True, highlight=False, quiet=not is_leader())
    columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # Each redraw takes the interpreter from the work, so there are few.
    with Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_interactive) as bar:
        task = bar.add_task(label, total=total)
        tenths_shown = -1

        def advance(done: int, total: int) -> None:
            nonlocal tenths_shown
            bar.update(task, completed=done, total=total)
            if bar.disable and (tenths := 10 * done // max(total, 1)) > tenths_shown:
                console.print(f"{label}: {done}/{total}")
                tenths_shown = tenths

        advance(0, total)
        yield advance
