"""The one reader of users' files: plain text, and records as JSON lines, a JSON array or a spreadsheet's CSV."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minillm.errors import MinillmError

MAX_RECORD_CHARACTERS = 100_000_000
_BETWEEN_VALUES = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class Record:
    path: Path
    line: int
    fields: dict[str, Any]  # Numbers stay as they were typed, so JSON and CSV agree.

    def text(self, key: str) -> str:
        value = self.fields.get(key)
        if value is None:
            raise self.error(f"{key} is missing")
        if not isinstance(value, str):
            raise self.error(f"{key} must be text, not {json.dumps(value):.40}")
        return value

    def error(self, cause: object) -> MinillmError:
        return _error(self.path, self.line, cause)


class _Object(dict[str, Any]):
    """A JSON object that remembers a key given twice, which a dict would silently drop."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def read_pieces(path: Path) -> Iterator[str]:
    """Yield a text file piece by piece, so that the caller reads no more than it needs."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            while piece := file.read(4096):
                if "\0" in piece:
                    raise UnicodeError
                yield piece
    except UnicodeError:
        raise MinillmError(f"{path} is not plain UTF-8 text: save it as such") from None
    except OSError as error:
        raise MinillmError(f"cannot read {path}: {error.strerror}") from None


def read_records(path: Path, columns: Sequence[str]) -> list[Record]:
    """Read every record. Keys come back in snake case; `columns` tell a table's header from a title above it."""
    buffer = io.StringIO()
    for piece in read_pieces(path):
        buffer.write(piece)
        if buffer.tell() > MAX_RECORD_CHARACTERS:
            raise MinillmError(f"{path} is over the limit of {MAX_RECORD_CHARACTERS:,} characters")
    text = buffer.getvalue()
    is_json = path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith(("{", "["))
    records = list(_json_records(path, text) if is_json else _table_records(path, text, columns))
    if not records:
        raise MinillmError(f"{path} holds no records")
    return records


def _json_records(path: Path, text: str) -> Iterator[Record]:
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_Object)
    start, end = 0, len(text.rstrip())
    line, counted = 1, 0
    try:
        if text.lstrip().startswith("["):
            decoder.decode(text)  # Check the array as a whole, then walk it for each item's line.
            start, end = text.index("[") + 1, end - 1
        while (start := _skip_separators(text, start)) < end:
            line, counted = line + text.count("\n", counted, start), start
            value, start = decoder.raw_decode(text, start)
            if not isinstance(value, _Object):
                raise _error(path, line, "expected a JSON object")
            yield _record(path, line, value.pairs)
    except json.JSONDecodeError as error:
        began = f", in the record that starts on line {line}" if counted and line < error.lineno else ""
        raise _error(path, error.lineno, f"not valid JSON ({error.msg.removesuffix(' at')}){began}") from None
    except RecursionError:
        raise _error(path, line, "the JSON is nested too deeply") from None


def _skip_separators(text: str, start: int) -> int:
    separators = _BETWEEN_VALUES.match(text, start)
    return separators.end() if separators else start


def _table_records(path: Path, text: str, columns: Sequence[str]) -> Iterator[Record]:
    lines = io.StringIO(text).readlines()
    header_line, delimiter = _find_header(path, lines, columns)
    rows = csv.reader(lines[header_line - 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line
    try:
        header = next(rows)
        line += 1
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise _error(path, line, f"more cells than the header has: put quotes round text with {delimiter!r}")
            if any(cell.strip() for cell in row) and row != header:
                yield _record(path, line, zip(header, row, strict=False))
            line = header_line + rows.line_num
    except csv.Error as error:
        raise _error(path, line, f"not valid CSV ({error}): check the quotes") from None


def _find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The header's line and the delimiter: whichever splits an early line into the wanted columns."""
    missing = list(columns)
    for number, line in enumerate(lines[:50], 1):
        for delimiter in ",;\t|":
            names = {_key(cell.strip().strip('"')) for cell in line.split(delimiter)}
            missing = min(missing, [column for column in columns if column not in names], key=len)
            if not missing:
                return number, delimiter
    raise MinillmError(f"{path} is not JSON, and as a table it has no column {' or '.join(missing)}")


def _record(path: Path, line: int, pairs: Iterable[tuple[str, Any]]) -> Record:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if (key := _key(name)) and fields.setdefault(key, value) != value:
            raise _error(path, line, f"{key!r} is given twice")
    return Record(path, line, fields)


def _key(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def _error(path: Path, line: int, cause: object) -> MinillmError:
    return MinillmError(f"{path}, line {line}: {cause}")
