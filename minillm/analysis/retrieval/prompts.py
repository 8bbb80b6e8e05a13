"""The wording around a haystack, and the tokens of its parts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from minillm.analysis.options.retrieval import TrialOptions
from minillm.analysis.records import as_typed, read_text
from minillm.analysis.requests import Request, write_requests
from minillm.analysis.retrieval.needles import Needle
from minillm.errors import MinillmError
from minillm.model import Focus
from minillm.text import Tokenizer

NULL_QUESTION = "N/A"  # what attention is calibrated against
CONTEXT = "{context}"
QUESTION = "{question}"
LONGEST_FILE_NAME = 255


class Wording(NamedTuple):
    """The fixed words of a trial's prompt."""

    language: str
    format: str  # the user's turn, with CONTEXT once and QUESTION at least once
    answer: str  # the cue with which a reply opens where the format gives none
    space: str
    system: str | None = None
    chat: bool = True

    @property
    def asks_last(self) -> bool:
        """True if the question follows the haystack. Only then can it attend to the needle."""
        return QUESTION in self.format.partition(CONTEXT)[2]

    @property
    def question_cue(self) -> str:
        """The words before the last question on its line, such as "Question:". It is empty if there are none."""
        before = self.format.rpartition(QUESTION)[0].rpartition(CONTEXT)[2]
        return before.rpartition("\n")[2].strip()


# Nothing before the haystack varies, so that all trials share their first tokens.
ENGLISH = Wording(
    "en", "Read the text, then answer the question after it.\n\n{context}\n\nQuestion: {question}", "Answer:", " "
)
CHINESE = Wording("zh", "请阅读下文，然后回答文末的问题。\n\n{context}\n\n问题：{question}", "回答：", "")


class Surroundings(NamedTuple):
    """The haystack on either side of a needle."""

    before: str
    after: str


class TrialPrompt(NamedTuple):
    """A trial's prompt, with the tokens of the answer within its needle."""

    text: str
    ids: list[int]
    answer: range
    focus: Focus | None  # from the question, up to where the reply starts, onto the needle before it


def usual_wording(needles: Sequence[Needle]) -> Wording:
    """Chinese if every question has Han characters, and none has kana."""
    questions = [needle.question for needle in needles]
    has_han = all(re.search("[\u4e00-\u9fff]", question) for question in questions)
    return CHINESE if has_han and not re.search("[\u3041-\u30fa]", "".join(questions)) else ENGLISH


def wording_for(tokenizer: Tokenizer, needles: Sequence[Needle], settings: TrialOptions) -> Wording:
    """Return the usual wording, with whatever the user has put in its place."""
    wording = usual_wording(needles)._replace(system=settings.system, chat=settings.chat)
    if settings.prompt_format is None:
        return wording
    text = _read_format(settings.prompt_format)
    if tokenizer.prompt(text).ids != tokenizer.prompt(text, control_tokens=True).ids:
        raise MinillmError("`prompt_format` holds control tokens: leave them out, as the chat template writes them")
    is_whole_prompt = not (settings.chat and tokenizer.has_chat_template) and not text.endswith((CONTEXT, QUESTION))
    return wording._replace(format=text, answer="" if is_whole_prompt else wording.answer)


def _read_format(given: str | Path) -> str:
    is_text = isinstance(given, str) and ("{" in given or len(given) > LONGEST_FILE_NAME)
    if not is_text and not Path(given).expanduser().exists():
        raise MinillmError(f"`prompt_format` is neither a file nor a text with {CONTEXT} and {QUESTION}: {given!s:.60}")
    text = str(given).replace("\\n", "\n") if is_text else read_text(Path(given).expanduser())
    if text.count(CONTEXT) != 1 or QUESTION not in text:
        raise MinillmError(f"`prompt_format` must hold {CONTEXT} once, and {QUESTION} at least once")
    return as_typed(text).strip()


def reply_start(tokenizer: Tokenizer, needle: Needle, wording: Wording) -> str:
    """Return the words that the reply is started with: the needle, up to the first token of its answer.

    The model can then go on with exactly the tokens that it sees in the haystack.
    """
    spelled = tokenizer.prompt(wording.answer + wording.space + needle.text)
    start = len(wording.answer + wording.space) + needle.answer_start
    first_token = spelled.span_at(start, start + len(needle.answer)).start
    # An answer that comes first still follows a space in the haystack, so it must follow one in the reply.
    return spelled.text[len(wording.answer) : spelled.offsets[first_token][0]].strip() or wording.answer


def write_prompts(
    tokenizer: Tokenizer,
    needle: Needle,
    question: str,
    surroundings: Sequence[Surroundings],
    start: str,
    wording: Wording,
) -> list[TrialPrompt]:
    """Write one prompt for each of the needle's surroundings. Each ends with the reply's first words, `start`."""
    first = needle.answer_start
    end = needle.answer_start + len(needle.answer)
    opening, _, closing = wording.format.partition(CONTEXT)
    # The query starts with the line that asks the last question, so "Question:" belongs to it.
    query_from = closing.rfind("\n", 0, closing.rfind(QUESTION)) + 1 if wording.asks_last else 0
    opening, between, query = (
        part.replace(QUESTION, question) for part in (opening, closing[:query_from], closing[query_from:])
    )
    requests = []
    for before, after in surroundings:
        request = Request(opening + before + wording.space)
        request.add(needle.text[:first], "needle")
        request.add(needle.answer, "needle", "answer")
        request.add(needle.text[end:], "needle")
        request.add(f"{wording.space if after[:1].strip() else ''}{after}{between}")
        requests.append(request.add(query, "query") if wording.asks_last else request.add(query))
    encoded = write_requests(
        tokenizer, requests, start, wording.answer, wording.space, system=wording.system, chat=wording.chat
    )
    return [
        TrialPrompt(
            each.text,
            each.ids,
            each.spans["answer"],
            Focus(each.query("query"), each.spans["needle"]) if wording.asks_last else None,
        )
        for each in encoded
    ]
