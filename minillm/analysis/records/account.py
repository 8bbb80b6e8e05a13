"""The account of a file's reading: which records were skipped and why, and which columns were not used."""

import logging
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from minillm.analysis.records.text import line_error
from minillm.errors import MinillmError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_NAMED_IN_THE_LOG = 5  # skipped records; a result's summary names them all


@dataclass
class Account:
    """What was read of a file, and what was left out."""

    path: Path
    is_published: bool = False
    n_read: int = 0  # records, with the skipped ones
    skipped: list[tuple[int, str]] = field(default_factory=list)  # line and cause
    unused: dict[str, None] = field(default_factory=dict)  # columns, in the file's order

    def refuse(self, line: int, cause: object) -> None:
        """Skip a record of a published set, which its user cannot be asked to mend. In any other file, raise."""
        if not self.is_published:
            raise line_error(self.path, line, cause) from None
        self.skipped.append((line, str(cause)))

    def check_any_left(self) -> None:
        if not self.n_read:
            raise MinillmError(f"{self.path} holds no records")
        if len(self.skipped) == self.n_read:
            line, cause = self.skipped[0]
            others = "; no other record can be used either" if self.n_read > 1 else ""
            raise line_error(self.path, line, cause + others)

    def log(self) -> None:
        self.log_skipped()
        if self.unused:
            logger.warning("%s: unused columns: %s.", self.path, ", ".join(self.unused))

    def log_skipped(self, start: int = 0) -> None:
        if skipped := self.skipped[start:]:
            named = [f"  line {line}: {cause}" for line, cause in skipped[:_NAMED_IN_THE_LOG]]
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
            "skipped": [{"line": line, "cause": cause} for line, cause in self.skipped],
            "unused_columns": list(self.unused),
        }


class FromFile(list[T]):
    """The items of a file, with the account of its reading."""

    def __init__(self, items_and_lines: Iterable[tuple[T, int]], account: Account) -> None:
        pairs = list(items_and_lines)
        super().__init__(item for item, _ in pairs)
        self.account = account
        self.lines = {id(item): line for item, line in pairs}  # by identity, since the caller may reorder the list


def input_file(items: object) -> dict[str, Any] | None:
    """Return the summary of the reading that the items come from, or None if they come from no file."""
    return items.account.summary() if isinstance(items, FromFile) else None


def screened(items: Sequence[T], check: Callable[[T], object]) -> list[T]:
    """Apply a check that needs the model, such as one of length, as if it had been part of the reading.

    An item that `check` raises an error for is skipped if it is from a published set. Otherwise the error stands, with
    the item's line if it has one.
    """
    if not isinstance(items, FromFile) or not all(id(item) in items.lines for item in items):
        for item in items:
            check(item)
        return list(items)
    account = deepcopy(items.account)
    kept = []
    for item in items:
        try:
            check(item)
        except MinillmError as error:
            account.refuse(items.lines[id(item)], error)
        else:
            kept.append((item, items.lines[id(item)]))
    account.log_skipped(len(items.account.skipped))
    account.check_any_left()
    return FromFile(kept, account)
