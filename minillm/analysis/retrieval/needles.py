"""The facts that are hidden in the haystack."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from minillm.analysis.records import FileRecord, Layout, Reader, as_typed
from minillm.analysis.words import find_phrase, words
from minillm.errors import MinillmError

COLUMNS = ("needle", "question", "real_needle")  # the paper's names for Needle's fields


@dataclass(frozen=True)
class Needle:
    """A sentence to hide in a haystack, a question about it, and the part of the sentence that answers it."""

    text: str
    question: str
    answer: str  # the part of `text` that answers the question

    def __post_init__(self) -> None:
        for field, column in zip(("text", "question", "answer"), COLUMNS, strict=True):
            value = " ".join(as_typed(getattr(self, field)).split())
            if not words(value):
                raise MinillmError(f"{column} has no words")
            object.__setattr__(self, field, value)

        # The paper's own third answer has a capital that its needle lacks. The needle's spelling is what gets copied.
        answer = f"the answer (real_needle) {self.answer!r}"
        starts = find_phrase(self.answer, self.text) or find_phrase(self.answer, self.text, ignore_case=True)
        if len(starts) != 1:
            raise MinillmError(f"{answer} must occur once in the needle, word for word, not {len(starts)} times")
        object.__setattr__(self, "answer", self.text[starts[0] : starts[0] + len(self.answer)])
        if find_phrase(self.answer, self.question):
            raise MinillmError(f"{answer} is given away by the question")

    @property
    def answer_start(self) -> int:
        return find_phrase(self.answer, self.text)[0]


def _built_in(sentence: str, question: str) -> Needle:
    before, answer, after = re.split("[{}]", sentence)
    return Needle(before + answer + after, question, answer)


_BUILT_IN = tomllib.loads(files(__package__).joinpath("needles.toml").read_text(encoding="utf-8"))
NEEDLE_SETS = {name: tuple(_built_in(*pair) for pair in pairs) for name, pairs in _BUILT_IN.items()}
NEEDLES = NEEDLE_SETS["literal"]


def needles_from(given: str | Path | Sequence[Needle] | None) -> tuple[Needle, ...]:
    """The needles of a built-in set, of a file or of a list. None gives the literal set."""
    if isinstance(given, str | Path):
        is_built_in = str(given) in NEEDLE_SETS and not Path(given).is_file()
        return NEEDLE_SETS[str(given)] if is_built_in else read_needles(given)
    needles = NEEDLES if given is None else tuple(given)
    if not needles or not all(isinstance(needle, Needle) for needle in needles) or len(set(needles)) < len(needles):
        raise MinillmError("`needles` must be a file, or one or more different Needle(text, question, answer)")
    return needles


def read_needles(path: str | Path) -> tuple[Needle, ...]:
    """Read JSON lines, a JSON array or a CSV table with `needle`, `question` and `real_needle`."""
    lines: dict[Needle, int] = {}

    def convert(record: FileRecord) -> Needle:
        needle = Needle(*map(record.text, COLUMNS))
        if needle in lines:
            raise MinillmError(f"the same needle as on line {lines[needle]}, which would count twice")
        lines[needle] = record.line
        return needle

    return tuple(Reader(path, Layout(COLUMNS), convert).take())
