"""From a file's records to an analysis's items."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from minillm.analysis.records.account import Account, FromFile, Place
from minillm.analysis.records.json_files import json_records
from minillm.analysis.records.record import FileRecord
from minillm.analysis.records.tables import Columns, table_records
from minillm.analysis.records.text import line_error, read_text
from minillm.errors import MinillmError

T = TypeVar("T")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OPENS_JSON_RECORDS = re.compile(r'\s*(\{\s*"|\[\s*[{\]])')


class Layout(NamedTuple):
    """What one kind of file looks like."""

    columns: Columns  # those that a table must have, which tell its header from a title above it
    is_published: Callable[[FileRecord], bool] = lambda record: False  # asked of a JSON file's first record
    split: Callable[[FileRecord], Iterable[FileRecord]] = lambda record: [record]  # where one object holds many


class Reader(Generic[T]):
    """Yields `convert(record)` for each record of a file, and parses no more of them than are asked for.

    `convert` raises a `MinillmError` for a record that it cannot use. The `account` then skips the record, or raises
    that error with the file and the line.
    """

    def __init__(self, path: str | Path, layout: Layout, convert: Callable[[FileRecord], T]) -> None:
        self.account = Account(Path(path).expanduser())
        self._layout = layout
        self._convert = convert
        self._places: list[Place] = []

    def __iter__(self) -> Iterator[T]:
        account = self.account
        for record in self._records():
            account.n_read += 1
            place = Place(record.line, account.n_read)
            try:
                item = self._convert(record)
            except MinillmError as error:
                account.refuse(place, error)
                continue
            account.unused |= dict.fromkeys(re.sub(r"\[\d+\]", "", name) for name in record.unused())
            self._places.append(place)
            yield item
        account.check_any_left()

    def take(self, limit: int | None = None) -> FromFile[T]:
        """Return the first `limit` items, or all of them, and log what was left out."""
        items = list(islice(self, limit))
        self.account.log()
        return FromFile(zip(items, self._places, strict=True), self.account)

    def _records(self) -> Iterator[FileRecord]:
        for number, record in enumerate(_parse(self.account.path, self._layout.columns)):
            if number == 0:
                self.account.is_published = not record.is_row and self._layout.is_published(record)
            try:
                yield from self._layout.split(record)
            except MinillmError as error:
                raise line_error(self.account.path, record.line, error) from None


def _parse(path: Path, columns: Columns) -> Iterator[FileRecord]:
    text = read_text(path)
    if _plain_name(path).endswith(_JSON_SUFFIXES) or _OPENS_JSON_RECORDS.match(text) or not text.strip():
        return json_records(path, text)
    return table_records(path, text, columns)


def holds_records(path: Path) -> bool:
    """True if the file's name marks it as records. This decides for an option that takes plain text too."""
    return _plain_name(path).endswith((*_JSON_SUFFIXES, ".csv", ".tsv", ".zip"))


def _plain_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz")
