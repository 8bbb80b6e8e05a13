"""Questions with their answers and passages."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from minillm.analysis.answers import normalised
from minillm.analysis.records import FileRecord, read_records


class Document(NamedTuple):
    """A passage of text, and the title of its source."""

    text: str
    title: str = ""


class Question(NamedTuple):
    """A question with its accepted answers, and the passages that a prompt may show with it."""

    text: str
    answers: Sequence[str]
    gold: Sequence[Document] = ()  # the passages that hold the answer
    distractors: Sequence[Document] = ()
    line: int = 0  # in its file

    @property
    def can_be_scored(self) -> bool:
        """False if every answer normalises to nothing, as "*" does, since any reply would then match."""
        return any(map(normalised, self.answers))


def read_questions(path: str | Path) -> list[Question]:
    """Records with `question` and `answers` or `answer`. Passages come as Lost in the Middle's `ctxs`, or `passage`."""
    return list(map(_question, read_records(Path(path).expanduser(), ("question",))))


def _question(record: FileRecord) -> Question:
    if not (text := record.text("question").strip()):
        raise record.error("the question is empty")
    answers = [each.strip() for each in record.texts("answers" if "answers" in record.fields else "answer")]
    if not record.has("ctxs"):
        given = [key for key in ("passage", "context") if record.has(key)]
        return Question(text, answers, [_document(record, key) for key in given[:1]], (), record.line)
    passages = record.records("ctxs")
    gold = [each for each in passages if each.has("isgold") and each.flag("isgold")]
    others = [each for each in passages if each not in gold]
    return Question(
        text, answers, [_document(x, "text") for x in gold], [_document(x, "text") for x in others], record.line
    )


def _document(record: FileRecord, key: str) -> Document:
    if not (text := record.text(key).strip()):
        raise record.error(f"{record.within}{key} is empty")
    return Document(text, record.text("title").strip() if record.has("title") else "")
