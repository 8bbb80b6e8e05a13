"""Everything that can be chosen about a detection."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from minillm.analysis.retrieval.grids import GRIDS
from minillm.analysis.retrieval.needles import Needle
from minillm.errors import MinillmError, check_choice, check_range

USUAL_LENGTH = 4096
MAX_LENGTHS = 128
SHORTEST_LENGTH = 32  # below this, a grid's cells would be less than a token apart

# Distinctive: only the words that neither the question nor grammar supplies count. Paper: all of the answer's words.
Gate = Literal["distinctive", "paper"]


@dataclass(frozen=True, kw_only=True)
class Settings:
    needles: str | Path | Sequence[Needle] | None = None  # a file, a built-in set's name, or the needles
    haystack: str | Path | None = None  # a file, a folder of .txt files, or generated prose
    max_length: int | None = None  # haystack tokens; by default USUAL_LENGTH, or what fits the model
    grid: str = "lattice"
    lengths: int | None = None  # how many the grid has, if not its own number
    gate: Gate = "distinctive"
    prime: bool = True  # start the reply with the needle's words before the answer
    max_tokens: int = 50  # of a reply
    seed: int = 0  # of the generated prose, and of every resampling

    def __post_init__(self) -> None:
        check_choice("grid", self.grid, GRIDS)
        check_choice("gate", self.gate, get_args(Gate))
        check_range("--lengths", self.lengths, 1, MAX_LENGTHS)
        if self.max_length is not None and self.max_length < SHORTEST_LENGTH:
            raise MinillmError(f"--max-length must be at least {SHORTEST_LENGTH}, not {self.max_length}")
