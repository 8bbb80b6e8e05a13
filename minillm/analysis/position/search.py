"""Finding passages that look relevant to a question and do not answer it."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from minillm.analysis.answers import holds_answer
from minillm.analysis.options.common import Progress
from minillm.analysis.position.sources import identity
from minillm.analysis.questions import Document, Question
from minillm.analysis.words import words

# BM25's usual constants
K1 = 1.2
B = 0.75
# These two keep the cost of a search from growing with the number of passages.
CANDIDATES_PER_WORD = 300
PATIENCE = 1000  # After so many unsuitable passages in a row, the rest are taken to be no better.


class _Postings(NamedTuple):
    """The passages that have one word."""

    places: NDArray[np.int64]  # ascending
    scores: NDArray[np.float64]  # what the word adds to the score of each
    best: NDArray[np.int64]  # the places to which it adds the most


class Passages:
    """The gold passages of many questions, each once however it is spelled, indexed by their words."""

    def __init__(self, questions: Sequence[Question], progress: Progress = lambda stage, done, total: None) -> None:
        distinct: dict[str, Document] = {}
        for question in questions:
            for passage in question.gold:
                distinct.setdefault(identity(passage.text), passage)
        self.all = list(distinct.values())
        self._progress = progress

    def nearest(self, question: Question) -> Iterator[Document]:
        """Distractors by BM25, best first. It ranks the best passages for each word, and any others follow unranked."""
        found = [self._index[word] for word in dict.fromkeys(words(question.text)) if word in self._index]
        candidates = np.unique(np.concatenate([np.empty(0, np.int64), *(postings.best for postings in found)]))
        scores = np.zeros(len(candidates))
        for postings in found:
            at = postings.places.searchsorted(candidates).clip(max=len(postings.places) - 1)
            scores += postings.scores[at] * (postings.places[at] == candidates)
        ranked = candidates[np.argsort(-scores, kind="stable")].tolist()
        yield from distracting(question, (self.all[place] for place in ranked), patience=len(ranked))
        seen = set(ranked)
        yield from distracting(question, (self.all[place] for place in self._mixed if place not in seen))

    @cached_property
    def _mixed(self) -> list[int]:
        """The places in an order that keeps no source's passages together, as a file does."""
        return random.Random(0).sample(range(len(self.all)), len(self.all))

    @cached_property
    def _index(self) -> dict[str, _Postings]:
        lengths = np.zeros(len(self.all))
        pairs: dict[str, list[int]] = defaultdict(list)  # place and count, in turn
        for place, passage in enumerate(self.all):
            own = Counter(words(f"{passage.title} {passage.text}"))
            lengths[place] = own.total()
            for word, count in own.items():
                pairs[word] += place, count
            self._progress("Indexing", place + 1, len(self.all))
        damping = K1 * (1 - B + B * lengths / max(lengths.sum(), 1) * len(lengths))

        def postings(places: NDArray[np.int64], counts: NDArray[np.int64]) -> _Postings:
            rarity = math.log(1 + (len(self.all) - len(places) + 0.5) / (len(places) + 0.5))
            scores = rarity * counts * (K1 + 1) / (counts + damping[places])
            return _Postings(places, scores, places[np.argsort(-scores, kind="stable")[:CANDIDATES_PER_WORD]])

        return {word: postings(np.array(own[::2]), np.array(own[1::2])) for word, own in pairs.items()}


def distracting(question: Question, passages: Iterable[Document], patience: int = PATIENCE) -> Iterator[Document]:
    """Keep the passages that neither hold an answer, nor are part of a gold passage, nor have its title."""
    titles = {identity(passage.title) for passage in question.gold if passage.title}
    texts = [identity(passage.text) for passage in question.gold]
    n_refused = 0
    for passage in passages:
        is_related = identity(passage.title) in titles or any(identity(passage.text) in text for text in texts)
        if not is_related and not holds_answer(f"{passage.title} {passage.text}", question.answers):
            n_refused = 0
            yield passage
        elif (n_refused := n_refused + 1) >= patience:
            return
