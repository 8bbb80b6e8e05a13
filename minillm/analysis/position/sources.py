"""Which passages are the same text, and a split into train and test that keeps those together."""

import random
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import regex

from minillm.analysis.questions import Question
from minillm.analysis.words import folded

LINKING_BYTES = 40  # Passages have shorter sentences in common by chance. Bytes weigh Latin and Han about alike.
BOILERPLATE = 10  # A sentence in more passages than this is a header or a footer, and no overlap.

_NOT_A_LETTER = regex.compile(r"[^\p{L}\p{N}\p{M}]+")
_STOP = regex.compile(r"[\p{Sentence_Terminal}།]")


@lru_cache(maxsize=1 << 17)  # A passage is tested against many questions.
def identity(text: str) -> str:
    """What is left of a text without its spacing, punctuation, letter case and Unicode form."""
    return _NOT_A_LETTER.sub("", folded(text)) or text.strip()


def split_by_source(
    questions: Sequence[Question], test_share: float, seed: int
) -> tuple[list[Question], list[Question]]:
    """Split questions into train and test. Those whose passages are linked, even through others, stay together."""
    leaders: dict[str, str] = {}

    def leader(source: str) -> str:
        while leaders.setdefault(source, source) != source:
            leaders[source] = leaders[leaders[source]]  # This keeps the chains short.
            source = leaders[source]
        return source

    for first, *others in _links(questions):
        for other in others:
            leaders[leader(other)] = leader(first)
    sources = [leader(identity(question.gold[0].text)) for question in questions]
    distinct = list(dict.fromkeys(sources))
    held_out = set(random.Random(seed).sample(distinct, round(test_share * len(distinct))))
    pairs = list(zip(questions, sources, strict=True))
    return [x for x, source in pairs if source not in held_out], [x for x, source in pairs if source in held_out]


def _links(questions: Sequence[Question]) -> list[list[str]]:
    """Groups that must stay together: a question's passages with their titles, and passages that overlap."""
    groups = [[identity(part) for passage in question.gold for part in passage if part] for question in questions]
    by_sentence: dict[str, set[str]] = defaultdict(set)
    for text in {passage.text for question in questions for passage in question.gold}:
        for sentence in map(identity, _STOP.split(text)):
            if len(sentence.encode()) >= LINKING_BYTES:
                by_sentence[sentence].add(identity(text))
    return groups + [list(passages) for passages in by_sentence.values() if len(passages) <= BOILERPLATE]
