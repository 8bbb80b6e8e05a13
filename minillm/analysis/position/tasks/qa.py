"""Multi-document question answering (Liu et al. 2023): one passage among many holds the answer."""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from minillm.analysis.answers import first_line, holds_answer
from minillm.analysis.options.position import ANSWER_TOKENS
from minillm.analysis.position.search import Passages
from minillm.analysis.position.task import Case, Item, ItemSource, Style, Task, placed
from minillm.analysis.prose import invented_name, paragraphs
from minillm.analysis.questions import Document, Question, question_reader

USUAL_ITEMS = 30
USUAL_DOCUMENTS = 10
INSTRUCTION = "Answer the question in a few words, from the search results below alone. Some of them are irrelevant."
PLAIN_TOWNS = 1000  # Later ones are numbered, or the names would run out.
DEEDS = [("designed", "bridge"), ("founded", "observatory"), ("painted", "town mural"), ("restored", "organ")]


def case_of(question: str, documents: Sequence[Document]) -> Case:
    """Return a question on some documents, in this task's wording."""
    return Case(INSTRUCTION, documents, f"Question: {question}", STYLE)


def _items(source: ItemSource) -> list[Item]:
    settings = source.settings
    wanted = settings.items or USUAL_ITEMS
    if settings.data:
        questions = _read(settings.data, wanted, source)
    else:
        n_invented = max(wanted, 3 * (settings.documents or 40))  # The others' passages serve as distractors.
        questions = list(islice(_invented(settings.seed), n_invented))
    passages = Passages(questions)
    items: list[Item] = []
    sample = [_line(1, passage)[:10_000] for passage in passages.all[:40]] or ["."]
    count = source.n_documents(USUAL_DOCUMENTS, 1.2 * source.n_tokens("\n".join(sample)) / len(sample))
    if questions[0].distractors and not settings.documents:
        count = max(1 + len(questions[0].distractors), 3)
    for number, question in enumerate(questions):
        if not question.can_be_scored or len(question.gold) != 1:
            source.skipped["not one gold passage" if question.can_be_scored else "no usable answer"] += 1
        elif len(others := list(islice(question.distractors or passages.nearest(question), count - 1))) < count - 1:
            source.skipped[f"fewer than {count - 1} distractors"] += 1
        else:
            case = case_of(question.text, others)
            closed = case._replace(instruction="Answer the question in a few words.", documents=[])
            baselines = {"closed book": closed, "gold only": case._replace(documents=question.gold, gold=[0])}
            items.append(
                Item(str(number), question.answers, placed(case, question.gold[0], settings.positions), baselines)
            )
        if len(items) == wanted:
            break
    return items


def _read(path: str | Path, n_items: int, source: ItemSource) -> list[Question]:
    """Stop at enough questions with their own distractors. One without any draws on the passages of the whole file."""
    reader = question_reader(path)
    questions: list[Question] = []
    n_usable = 0
    for question in reader:
        questions.append(question)
        n_documents = source.settings.documents or max(1 + len(questions[0].distractors), 3)
        has_documents = len(question.gold) == 1 and len(question.distractors) >= n_documents - 1
        n_usable += question.can_be_scored and has_documents
        if n_usable == n_items and all(each.distractors for each in questions):
            break
    source.finish(reader)
    return questions


def _invented(seed: int) -> Iterator[Question]:
    """A passage is two sentences of neutral prose around one fact, on a town that no other passage has."""
    rng = random.Random(seed)
    towns: set[str] = set()
    for paragraph in paragraphs(seed):
        town = invented_name("town", rng)
        person = invented_name("person", rng)
        (verb, thing) = rng.choice(DEEDS)
        town = f"{town} {len(towns)}" if len(towns) >= PLAIN_TOWNS else town
        if town not in towns and "\n" not in paragraph:
            towns.add(town)
            first, second, *_ = [*paragraph.split(". "), "That is all"]
            passage = Document(f"{first}. The {thing} of {town} was {verb} by {person}. {second}.", town)
            yield Question(f"Who {verb} the {thing} of {town}?", [person.split()[-1]], [passage])


def _line(number: int | None, passage: Document) -> str:
    label = "Document " if number is None else f"Document [{number}]"
    return f"{label}(Title: {passage.title}) {passage.text}" if passage.title else f"{label.rstrip()} {passage.text}"


def _judge(item: Item, reply: str) -> dict[str, bool | int]:
    line = first_line(reply)
    return {"right": holds_answer(line, item.answers), "whole_words": holds_answer(line, item.answers, True)}


STYLE = Style(_line, "Answer:", max_tokens=ANSWER_TOKENS)
TASK = Task("Multi-document question answering", _items, _judge)
