"""Tables with commas, semicolons, tabs or bars between their cells."""

import csv
import io
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from minillm.analysis.records.record import FileRecord, key_of
from minillm.analysis.records.text import MAX_FILE_SIZE, line_error
from minillm.errors import MinillmError

Columns = Sequence[str | tuple[str, ...]]  # A tuple lists the names that one column may have.

_CSV_LIMIT_LOCK = threading.RLock()
_MAX_TITLE_LINES = 50
_MARKDOWN_RULE = re.compile(r"[\s|:]*---[\s|:-]*")
_QUOTED_WITH_ESCAPES = re.compile(r'".*"".*"')


class _Row(NamedTuple):
    lines: range  # counted from 0, and more than one if a cell has a line break
    cells: list[str]
    fault: str = ""  # why the file cannot be read from here on


@contextmanager
def csv_reader(lines: Iterable[str], **dialect: Any) -> Iterator[Any]:
    """A `csv.reader` that takes long cells. The limit on them belongs to the whole process, so it is put back."""
    with _CSV_LIMIT_LOCK:
        limit = csv.field_size_limit(MAX_FILE_SIZE)
        try:
            yield csv.reader(lines, **dialect)
        finally:
            csv.field_size_limit(limit)


def table_records(path: Path, text: str, columns: Columns) -> Iterator[FileRecord]:
    """Yield the rows under the header, which is the first line that has the `columns`."""
    # Files that were joined have a byte-order mark and a header in the middle.
    lines = [line.removeprefix("\ufeff") for line in io.StringIO(text)]
    start, delimiter = _find_header(path, lines, columns)
    rows = _quoted_rows(lines, start, delimiter)
    if delimiter == "\t":
        rows = _tab_rows(lines, rows)
    header = list(map(key_of, rows[0].cells))
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    for row in rows:
        line = row.lines.start + 1
        if row.fault:
            raise line_error(path, line, row.fault)
        if not any(map(str.strip, row.cells)) or _MARKDOWN_RULE.fullmatch(lines[row.lines.start]):
            continue
        keys = [key_of(cell[:100]) for cell in row.cells]
        if row is rows[0] or keys == header:
            continue
        if len(set(keys) & set(names)) > 1 and not _missing(columns, keys):
            raise line_error(path, line, f"a second header, with other columns than the one on line {start + 1}")
        if any(map(str.strip, row.cells[len(header) :])):
            raise line_error(path, line, f"more cells than the header has: put quotes round text with {delimiter!r}")
        yield FileRecord(line, zip_longest(names, row.cells[: len(names)]), is_row=True)


def _find_header(path: Path, lines: list[str], columns: Columns) -> tuple[int, str]:
    """Return the header's index and the delimiter: whichever splits an early line into the wanted columns."""
    missing = _missing(columns, [])
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in ",;\t|":
            keys = [key_of(cell.strip().strip('"')[:100]) for cell in line.split(delimiter)]
            missing = min(missing, _missing(columns, keys), key=len)
            if not missing:
                return index, delimiter
    raise MinillmError(f"{path} is not JSON, and as a table it has no column {' or '.join(missing)}")


def _missing(columns: Columns, keys: list[str]) -> list[str]:
    spellings = [(column,) if isinstance(column, str) else column for column in columns]
    return [names[0] for names in spellings if not any(name in keys for name in names)]


def _quoted_rows(lines: list[str], start: int, delimiter: str) -> list[_Row]:
    """Split the lines as a spreadsheet does, where quotes round a cell protect delimiters and line breaks."""
    rows = []
    first = start
    with csv_reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True) as reader:
        try:
            for cells in reader:
                rows.append(_Row(range(first, start + reader.line_num), cells))
                first = start + reader.line_num
        except csv.Error as error:
            rows.append(_Row(range(first, len(lines)), [], f"not valid CSV ({error}): check the quotes"))
    return rows


def _tab_rows(lines: list[str], quoted: list[_Row]) -> list[_Row]:
    """Return the rows of a file with tabs. A spreadsheet quotes its cells, but a script just joins them with tabs.

    The quotes are ordinary text if they break a spreadsheet's rules, or would join whole rows into one. Every line
    must then be a whole row.
    """
    width = len(quoted[0].cells)
    plain = [_Row(range(index, index + 1), line.rstrip("\n").split("\t")) for index, line in enumerate(lines)]

    def joins_rows(row: _Row) -> bool:
        has_a_row_inside = any("\n" in cell and cell.count("\t") >= width - 1 for cell in row.cells)
        return has_a_row_inside and sum(len(plain[index].cells) == width for index in row.lines) > 1

    if (suspect := next((row for row in quoted if row.fault or joins_rows(row)), None)) is None:
        return quoted
    header, *body = (row for row in plain[quoted[0].lines.start :] if any(map(str.strip, row.cells)))
    cells = [cell for row in body for cell in row.cells]
    has_spreadsheet_quotes = '"' in "".join(header.cells) or any(map(_QUOTED_WITH_ESCAPES.fullmatch, cells))
    if not has_spreadsheet_quotes and all(len(row.cells) == width for row in body):
        return [header, *body]
    fault = suspect.fault or "the quote that opens here takes in whole rows: check it, or save the file as JSON lines"
    return [*quoted[: quoted.index(suspect)], suspect._replace(fault=fault)]
