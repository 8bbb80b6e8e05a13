"""Everything that can be chosen about a position study."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minillm.errors import check_range

MAX_DOCUMENTS = 10_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    task: str = "qa"
    methods: Sequence[str] = ()  # remedies, each compared with the plain run
    data: str | Path | None = None  # None: generated items
    items: int | None = None  # None: the task's usual number
    documents: int | None = None  # in a prompt; None: as the file has them, or the task's usual number if that fits
    positions: int = 5  # how many places the gold document takes, evenly spread
    lengths: Sequence[int] | None = None  # of flenqa's texts, in tokens
    uuids: bool = False  # kv's keys as published, in place of eight hexadecimal digits
    temperature: float | None = 5e-5  # of calibration; None: 0.2 over the prompt's length
    seed: int = 0

    def __post_init__(self) -> None:
        given = [self.methods] if isinstance(self.methods, str) else self.methods
        object.__setattr__(self, "methods", [name for name in dict.fromkeys(given) if name != "plain"])
        check_range("--items", self.items, 2, 10_000)
        check_range("--documents", self.documents, 3, MAX_DOCUMENTS)
        check_range("--positions", self.positions, 3, 100)
        check_range("--temperature", self.temperature, 1e-12, 1e6)
        for length in self.lengths or ():
            check_range("--length", length, 100, 1_000_000)
