"""How every command saves its result and prints it."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from minillm.analysis.results import Result
    from minillm.analysis.statistics import Interval
    from minillm.analysis.sweep import Sweep

R = TypeVar("R", bound="Result")

# A pipe may end at a terminal too, so what begins an escape sequence never goes out. The rest only moves the cursor.
ESCAPES = re.compile(r"[\x1b\x80-\x9f]")
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def produce(command: str, out: Path | None, analysis: Callable[["Sweep"], R], tell: Callable[[R], None]) -> R:
    """Run an analysis in its folder, write its files and print it. Under torchrun, all but one process end here."""
    from minillm import report
    from minillm.analysis.sweep import sweeping
    from minillm.cli.progress import Bars

    with closing(Bars()) as bars, sweeping(out, report.files_of(command), bars) as sweep:
        result = analysis(sweep)
        if not sweep.leads:
            sys.exit()
        assert sweep.folder
        report.write_files(result, sweep.folder)
    tell(result)
    print(f"\nReport: {sweep.folder / report.PAGE}")
    return result


def harmless(text: str) -> str:
    """Text from a file or a model, which a terminal will show and not obey."""
    return (CONTROLS if sys.stdout.isatty() else ESCAPES).sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is set left, and the others right."""
    cells = [[harmless(str(cell)) for cell in row] for row in (header, *rows)]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *others in cells:
        print("  ".join([name.ljust(first), *map(str.rjust, others, widths)]).rstrip())


def with_interval(value: "Interval", form: str = ".1f") -> str:
    return f"{value.mean:{form}} ({value.low:{form}} to {value.high:{form}})"
