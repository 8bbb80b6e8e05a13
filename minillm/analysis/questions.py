"""Questions with their answers and passages."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from minillm.analysis.answers import is_usable
from minillm.analysis.records import FileRecord, FromFile, Layout, Reader
from minillm.errors import MinillmError

PASSAGE = ("passage", "context")
PASSAGES = ("passages", "contexts")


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
        """False if no answer has a word or a number, as "*" has none."""
        return any(map(is_usable, self.answers))


def read_questions(path: str | Path, limit: int | None = None, distractors: bool = True) -> FromFile[Question]:
    """Read a file's questions, or its first `limit`. Without `distractors`, only the gold passages are kept.

    A record has `question`, `answer` or `answers`, and perhaps `passage` or `passages`. SQuAD and Lost in the Middle
    load as they are published.
    """
    return question_reader(path, distractors).take(limit)


def question_reader(path: str | Path, distractors: bool = True) -> Reader[Question]:
    """As `read_questions`, for a caller that decides on the way how far to read."""
    layout = Layout(["question", ("answer", "answers")], _is_published, _single_questions)
    return Reader(path, layout, partial(_question, with_distractors=distractors))


def _is_published(record: FileRecord) -> bool:
    return record.has("ctxs") or record.holds_records("answers") or _is_nested_squad(record)


def _is_nested_squad(record: FileRecord) -> bool:
    return not record.has("question") and record.holds_records("data")


def _single_questions(record: FileRecord) -> Iterator[FileRecord]:
    """SQuAD's own file is one object, with articles that have paragraphs that have questions."""
    if not _is_nested_squad(record):
        yield record
        return
    for article in record.records("data"):
        for paragraph in article.records("paragraphs"):
            for question in paragraph.records("qas"):
                question.fields |= {"title": article.fields.get("title"), "context": paragraph.fields.get("context")}
                yield question


def _question(record: FileRecord, with_distractors: bool) -> Question:
    text = _filled(record, "question")
    answers = list(dict.fromkeys(each.strip() for each in _answers(record)))
    if not record.has("ctxs"):
        return Question(text, answers, _own_passages(record), (), record.line)
    gold: list[Document] = []
    others: list[Document] = []
    for each in record.records("ctxs"):
        is_gold = each.has("isgold") and each.flag("isgold")
        (gold if is_gold else others).append(Document(_filled(each, "text"), _title(each)))
    if others and not with_distractors:
        record.pass_over("ctxs (those without isgold)")
    return Question(text, answers, gold, others if with_distractors else [], record.line)


def _answers(record: FileRecord) -> list[str]:
    """SQuAD gives each answer as an object with its `text`, or on the Hub all of them as one such object."""
    key = record.first_of("answers", "answer")
    is_squad = key == "answers" and record.holds_records(key)
    answers = [text for each in record.records(key) for text in _spans(each)] if is_squad else record.texts(key)
    is_impossible = record.has("is_impossible") and record.flag("is_impossible")
    if is_impossible or (is_squad and not answers):
        raise MinillmError(f"{record.within}question has no answer in its passage")
    return answers


def _spans(answer: FileRecord) -> list[str]:
    return answer.texts("text") if isinstance(answer.fields.get("text"), list) else [answer.text("text")]


def _own_passages(record: FileRecord) -> list[Document]:
    key = record.first_of(*PASSAGE, *PASSAGES)
    if not record.has(key):
        if record.within:  # SQuAD's own file
            raise MinillmError(f"{record.within}question is on a paragraph without a context")
        return []
    is_one = key in PASSAGE and not record.spells_list(key)
    texts = [_filled(record, key)] if is_one else filter(None, map(str.strip, record.texts(key)))
    return [Document(text, _title(record)) for text in texts]


def _filled(record: FileRecord, key: str) -> str:
    if not (text := record.text(key).strip()):
        raise MinillmError(f"{record.within}{key} is empty")
    return text


def _title(record: FileRecord) -> str:
    return record.text("title").strip() if record.has("title") else ""
