"""The text that needles are hidden in, and where it may be cut."""

import textwrap
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import regex

from minillm.analysis.prose import paragraphs
from minillm.analysis.records import read_prose
from minillm.analysis.retrieval.needles import Needle
from minillm.analysis.retrieval.prompts import usual_wording
from minillm.analysis.words import find_phrase
from minillm.errors import MinillmError
from minillm.text import Tokenizer

LONGEST_SENTENCE = 256  # in tokens; a longer stretch is a list or unpunctuated text, and is split between words
LONGEST_WORD = 40  # in characters; a longer stretch is a script without spaces, and is split anywhere
LINE_WIDTH = 72
BUILT_IN_PARAGRAPHS = 30_000  # about 1.5 million tokens

# A full stop needs a space after it, as in a number it has none. The marks of Chinese and Japanese never have one.
_CLOSERS = r"[\"'\p{Pf}\p{Pe}]*"
SENTENCE_END = rf"(?<!\b(?:Mr|Mrs|Ms|Dr|St))[\p{{Sentence_Terminal}}།]{_CLOSERS}(?=\s|$)|[。！？]+{_CLOSERS}"
_LAST_WORD = regex.compile(r"\s+\S*$")


class Haystack:
    """The first `length` tokens of a text. Places in it are given in tokens and returned as character offsets."""

    def __init__(self, pieces: Iterable[str], tokenizer: Tokenizer, length: int, name: str) -> None:
        text, self._token_ends = _read_enough(iter(pieces), tokenizer, length + LONGEST_SENTENCE)
        if len(self._token_ends) < length:
            raise MinillmError(
                f"{name} has {len(self._token_ends):,} tokens, and {length:,} are needed: "
                "give more text or a lower `max_length`"
            )
        self._sentence_ends = [0, *(match.end() for match in regex.finditer(SENTENCE_END, text))]
        self.text = text[: self._token_ends[length - 1]].rstrip()

    def cut(self, n_tokens: int) -> int:
        """Return the character offset at which the first `n_tokens` tokens end."""
        return min(self._token_ends[n_tokens - 1], len(self.text)) if n_tokens else 0

    def tokens_before(self, offset: int) -> int:
        return bisect_right(self._token_ends, offset)

    def gap_before(self, n_tokens: int) -> int:
        """Return the last offset within `n_tokens` tokens where a needle can go: a sentence's end if possible."""
        offset = self.cut(n_tokens)
        following = bisect_right(self._sentence_ends, offset)
        start, *end = self._sentence_ends[following - 1 : following + 1]
        if start == offset or (end and self.tokens_before(end[0]) - self.tokens_before(start) <= LONGEST_SENTENCE):
            return start
        word = _LAST_WORD.search(self.text, max(start, offset - LONGEST_WORD), offset + 1)
        return word.start() if word else self._whole_character(offset)

    def _whole_character(self, offset: int) -> int:
        """Move an offset back until it parts no letter from its marks, as a token's end in Thai or Burmese may."""
        nearby = regex.finditer(r"\X", self.text, pos=max(offset - LONGEST_WORD, 0), endpos=offset + 1)
        return max(match.start() for match in nearby) if offset < len(self.text) else offset


def load_haystack(
    path: str | Path | None, tokenizer: Tokenizer, length: int, needles: Sequence[Needle], seed: int
) -> Haystack:
    """Read a file or a folder of .txt files. With no path, generate prose."""
    if path is None:
        return Haystack(_generated(seed, needles), tokenizer, length, "the built-in haystack")
    haystack = Haystack(read_prose(Path(path).expanduser()), tokenizer, length, str(path))
    for needle in needles:
        if find_phrase(needle.answer, haystack.text):
            raise MinillmError(f"{path} already holds the answer {needle.answer!r}: change the needle or the haystack")
    return haystack


def _generated(seed: int, needles: Sequence[Needle]) -> Iterator[str]:
    for paragraph in islice(paragraphs(seed, usual_wording(needles).language), BUILT_IN_PARAGRAPHS):
        if not any(needle.answer in paragraph and find_phrase(needle.answer, paragraph) for needle in needles):
            # Set like a plain-text book. On unbroken lines some heads score far higher than they do on one.
            lines = (textwrap.fill(line, LINE_WIDTH, break_on_hyphens=False) for line in paragraph.split("\n"))
            yield "\n".join(lines) + "\n\n"


def _read_enough(pieces: Iterator[str], tokenizer: Tokenizer, n_tokens: int) -> tuple[str, list[int]]:
    """Enough of the text for `n_tokens`, or all of it, and the offset at which each of its tokens ends."""
    read: list[str] = []
    size = 0
    wanted = 5 * n_tokens
    while True:
        while size < wanted and (piece := next(pieces, None)) is not None:
            read.append(piece)
            size += len(piece)
        text = "\n".join(line.rstrip() for line in "".join(read).strip().split("\n"))
        ends = [end for _, end in tokenizer.prompt(text, start_token=False).offsets]
        if len(ends) > n_tokens or size < wanted:
            return text, ends
        wanted = 2 * size
