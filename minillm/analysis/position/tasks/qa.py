"""Multi-document question answering (Liu et al. 2023): one passage among many holds the answer."""

import random
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from minillm.analysis.answers import first_line, has_substring, is_right
from minillm.analysis.options.position import ANSWER_TOKENS
from minillm.analysis.position.search import Passages
from minillm.analysis.position.task import Case, Item, ItemSource, Style, Task, placed
from minillm.analysis.prose import invented_name, paragraphs
from minillm.analysis.questions import Document, Question, question_reader

USUAL_ITEMS = 30
USUAL_DOCUMENTS = 10
INSTRUCTION = "Answer the question in a few words, from the search results below alone. Some of them are irrelevant."
PLAIN_TOWNS = 1000  # Later ones are numbered, or the names would run out.
LABEL = re.compile(r"Document (?:\[(\d{1,5})\])?")
ECHOED_CHARACTERS = 20
DEEDS = [("designed", "bridge"), ("founded", "observatory"), ("painted", "town mural"), ("restored", "organ")]


def case_of(question: str, documents: Sequence[Document]) -> Case:
    """Return a question on some documents, in this task's wording."""
    return Case(INSTRUCTION, documents, f"Question: {question}", STYLE)


def _items(source: ItemSource) -> Iterator[Item]:
    settings = source.settings
    wanted = settings.items or USUAL_ITEMS
    if settings.data:
        questions = _read(settings.data, wanted, source)
    else:
        n_invented = max(wanted, 3 * (settings.documents or 40))  # The others' passages serve as distractors.
        questions = list(islice(_invented(settings.seed), n_invented))
    passages = Passages(questions)
    n_items = 0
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
            # In a script that the tokenizer spells byte by byte, a short answer takes many tokens.
            longest = max(ANSWER_TOKENS, 2 * min(map(source.n_tokens, question.answers)))
            case = case._replace(style=STYLE._replace(max_tokens=longest))
            closed = case._replace(instruction="Answer the question in a few words.", documents=[])
            baselines = {"closed book": closed, "gold only": case._replace(documents=question.gold, gold=[0])}
            yield Item(str(number), question.answers, placed(case, question.gold[0], settings.positions), baselines)
            if (n_items := n_items + 1) == wanted:
                return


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


def _continues_the_list(reply: str, documents: Sequence[Document]) -> bool:
    """True if the reply opens as a document does in the prompt, with its label. That is an echo from the start."""
    if not (label := LABEL.match(reply)):
        return False
    number = int(label[1]) if label[1] else None
    openings = (_line(number, each._replace(text=each.text[:ECHOED_CHARACTERS])) for each in documents)
    return any(reply.startswith(opening) or opening.startswith(reply) for opening in openings)


def _judge(item: Item, reply: str) -> dict[str, bool | int]:
    line = first_line(reply)
    case = next(iter(item.cases.values()))
    asked = case.question.removeprefix("Question: ")
    is_own = not _continues_the_list(line, case.documents)
    return {
        "right": is_own and is_right(line, item.answers, context=item.context, question=asked),
        "whole_words": is_right(line, item.answers),
        "substring": has_substring(line, item.answers),
    }


STYLE = Style(_line, "Answer:", max_tokens=ANSWER_TOKENS)
TASK = Task("Multi-document question answering", _items, _judge)
