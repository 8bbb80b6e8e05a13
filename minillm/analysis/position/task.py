"""What a task is made of: items, the wording around their documents, and a judge."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from minillm.analysis.options.position import StudyOptions
from minillm.analysis.questions import Document
from minillm.analysis.records import Reader
from minillm.text import Tokenizer

Position = int | str
FRAME_TOKENS = 256  # left for a template, the question, a remedy's wording and the reply, when sizing items


class Style(NamedTuple):
    """How a task lays out its documents, and how its replies start and end."""

    document: Callable[[int | None, Document], str]  # with its number from 1, or without
    lead: str  # what the reply is started with
    max_tokens: int
    opening: str = ""  # just before the documents
    separator: str = "\n"  # after each
    closing: str = "\n"
    one_line: bool = True  # whether the reply ends with its first line
    choices: Sequence[str] = ()  # a model with no chat template gets to say only one of these


class Case(NamedTuple):
    """What one prompt says: an instruction, documents and a question. The gold documents hold the answer."""

    instruction: str
    documents: Sequence[Document]
    question: str
    style: Style
    gold: Sequence[int] = ()  # indices of documents

    def reordered(self, order: Sequence[int]) -> "Case":
        return self._replace(documents=[self.documents[i] for i in order], gold=[order.index(i) for i in self.gold])


@dataclass(frozen=True)
class Item:
    """One question of a study, with a prompt for each position of its gold document."""

    name: str  # Items of one name are not independent.
    answers: Sequence[str]
    cases: Mapping[Position, Case]  # the same documents, with the gold at each position
    baselines: Mapping[str, Case] = field(default_factory=dict)
    groups: Mapping[str, Position] = field(default_factory=dict)  # what else accuracy is broken down by
    key_facts: Sequence[str] = ()

    @property
    def context(self) -> str:
        """The documents with the gold first, which a reply gets nothing for echoing.

        One order serves every position, so that the same reply gets the same verdict at each.
        """
        return "\n".join(document.text for case in islice(self.cases.values(), 1) for document in case.documents)


class ItemSource(NamedTuple):
    """What a task builds its items from."""

    settings: StudyOptions
    tokenizer: Tokenizer
    context_limit: int
    skipped: Counter[str]  # reason: how many; the task counts here what it cannot use
    input_file: dict[str, Any]  # filled by `finish`, if the task reads a file

    def finish(self, reader: Reader[Any]) -> None:
        """Log and keep what the reader left out of the records that it has read."""
        reader.account.log()
        self.input_file.update(reader.account.summary())

    def n_tokens(self, text: str) -> int:
        return len(self.tokenizer.prompt(text, start_token=False).ids)

    def n_documents(self, usual: int, tokens_each: float) -> int:
        """Return the number of documents that the user asked for, or else `usual`, or as many as fit the context."""
        return self.settings.documents or max(min(usual, int((self.context_limit - FRAME_TOKENS) / tokens_each)), 3)


class Task(NamedTuple):
    """A kind of study: how its items are built, and how a reply to one is judged."""

    title: str
    items: Callable[[ItemSource], Iterable[Item]]  # one at a time, so that a study that is too large is refused early
    judge: Callable[[Item, str], dict[str, bool | int]]  # of a reply: "right", and whatever else is worth a mean
    next_word: bool = False  # whether to measure next-word accuracy beside it


def placed(case: Case, gold: Document, n_positions: int) -> dict[Position, Case]:
    """Return the case with the gold document inserted at each of `n_positions` evenly spaced indices.

    The other documents keep their order. Five positions among 20 documents are 0, 4, 9, 14 and 19.
    """
    others = case.documents
    count = len(case.documents) + 1
    indices = (max(math.ceil(i * count / (n_positions - 1)) - 1, 0) for i in range(n_positions))
    return {i: case._replace(documents=[*others[:i], gold, *others[i:]], gold=[i]) for i in indices}
