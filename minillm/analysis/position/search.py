"""Finding passages that look relevant to a question and do not answer it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from minillm.analysis.answers import holds_answer
from minillm.analysis.questions import Document, Question
from minillm.analysis.words import words

# BM25's usual constants
K1 = 1.2
B = 0.75


class Passages:
    """The gold passages of many questions, indexed by their words."""

    def __init__(self, questions: Sequence[Question]) -> None:
        self.all = list(dict.fromkeys(passage for question in questions for passage in question.gold))

    def nearest(self, question: Question) -> Iterator[Document]:
        """Distractors by BM25, best first."""
        scores = np.zeros(len(self.all))
        for word in dict.fromkeys(words(question.text)):
            if places := self._weights.get(word):
                rarity = math.log(1 + (len(self.all) - len(places) + 0.5) / (len(places) + 0.5))
                scores[list(places)] += rarity * np.fromiter(places.values(), float)
        return distracting(question, (self.all[place] for place in np.argsort(-scores, kind="stable")))

    @cached_property
    def _weights(self) -> dict[str, dict[int, float]]:
        counts = [Counter(words(f"{passage.title} {passage.text}")) for passage in self.all]
        mean_length = sum(own.total() for own in counts) / len(counts) or 1
        weights: dict[str, dict[int, float]] = defaultdict(dict)
        for place, own in enumerate(counts):
            damping = K1 * (1 - B + B * own.total() / mean_length)
            for word, count in own.items():
                weights[word][place] = count * (K1 + 1) / (count + damping)
        return weights


def distracting(question: Question, passages: Iterable[Document]) -> Iterator[Document]:
    """Keep the passages that neither hold an answer nor come from a gold passage's source."""
    titles = {passage.title for passage in question.gold if passage.title}
    for passage in passages:
        is_related = passage.title in titles or passage in question.gold
        if not is_related and not holds_answer(f"{passage.title} {passage.text}", question.answers):
            yield passage
