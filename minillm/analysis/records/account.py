"""The account of a file's reading: which records were skipped and why, and which columns were not used."""

import logging
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from minillm.errors import MinillmError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_NAMED_IN_THE_LOG = 5  # skipped records; a result's summary names them all


class Place(NamedTuple):
    """Where a record is in its file. Both count from 1."""

    line: int
    record: int

    def __str__(self) -> str:
        # A line says enough, unless the file has many records on each.
        return f"line {self.line}, record {self.record}" if self.record > self.line else f"line {self.line}"


@dataclass
class Account:
    """What was read of a file, and what was left out."""

    path: Path
    is_published: bool = False
    n_read: int = 0  # records, with the skipped ones
    skipped: list[tuple[Place, str]] = field(default_factory=list)  # each with its cause
    unused: dict[str, None] = field(default_factory=dict)  # columns, in the file's order

    def refuse(self, place: Place, cause: object) -> None:
        """Skip a record of a published set, which its user cannot be asked to mend. In any other file, raise."""
        if not self.is_published:
            raise MinillmError(f"{self.path}, {place}: {cause}") from None
        self.skipped.append((place, str(cause)))

    def check_any_left(self) -> None:
        if not self.n_read:
            raise MinillmError(f"{self.path} holds no records")
        if len(self.skipped) == self.n_read:
            place, cause = self.skipped[0]
            others = "; no other record can be used either" if self.n_read > 1 else ""
            raise MinillmError(f"{self.path}, {place}: {cause}{others}")

    def log(self) -> None:
        self.log_skipped()
        if self.unused:
            logger.warning("%s: unused columns: %s.", self.path, ", ".join(self.unused))

    def log_skipped(self, start: int = 0) -> None:
        if skipped := self.skipped[start:]:
            named = [f"  {place}: {cause}" for place, cause in skipped[:_NAMED_IN_THE_LOG]]
            if n_more := len(skipped) - len(named):
                named.append(f"  and {n_more:,} more")
            counts = f"{len(skipped):,} of {self.n_read:,}"
            logger.warning("%s: skipped %s records as unusable:\n%s", self.path, counts, "\n".join(named))

    def summary(self) -> dict[str, Any]:
        """The account as a result's summary has it, under `input_file`."""
        return {
            "name": self.path.name,
            "n_read": self.n_read,
            "n_skipped": len(self.skipped),
            "skipped": [{**place._asdict(), "cause": cause} for place, cause in self.skipped],
            "unused_columns": list(self.unused),
        }


class FromFile(list[T]):
    """The items of a file, with the account of its reading."""

    def __init__(self, placed: Iterable[tuple[T, Place]], account: Account) -> None:
        pairs = list(placed)
        super().__init__(item for item, _ in pairs)
        self.account = account
        self.places = {id(item): place for item, place in pairs}  # by identity, as the caller may reorder the list


def input_file(items: object) -> dict[str, Any] | None:
    """Return the summary of the reading that the items come from, or None if they come from no file."""
    return items.account.summary() if isinstance(items, FromFile) else None


def screened(items: Sequence[T], check: Callable[[T], object]) -> list[T]:
    """Apply a check that needs the model, such as one of length, as if it had been part of the reading.

    An item that `check` raises an error for is skipped if it is from a published set. Otherwise the error stands, with
    the item's line if it has one.
    """
    if not isinstance(items, FromFile) or not all(id(item) in items.places for item in items):
        for item in items:
            check(item)
        return list(items)
    account = deepcopy(items.account)
    kept = []
    for item in items:
        try:
            check(item)
        except MinillmError as error:
            account.refuse(items.places[id(item)], error)
        else:
            kept.append((item, items.places[id(item)]))
    account.log_skipped(len(items.account.skipped))
    account.check_any_left()
    return FromFile(kept, account)
