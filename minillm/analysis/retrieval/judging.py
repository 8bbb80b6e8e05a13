"""When a reply ends, and whether it holds the answer."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import regex

from minillm.analysis.options.retrieval import Gate
from minillm.analysis.retrieval.haystack import SENTENCE_END
from minillm.analysis.retrieval.needles import Needle
from minillm.analysis.retrieval.prompts import ENGLISH, Wording
from minillm.analysis.words import distinctive_words, find_phrase, recall, words
from minillm.decoding import Sampling
from minillm.endings import Ending
from minillm.model import Transformer
from minillm.text import Tokenizer

PASS_MARK = 50  # a trial passes with a recall strictly above this

_MOVED_ON = regex.compile(
    rf"""
    (?:{SENTENCE_END})[^\S\n]*\n  # A line ends with its sentence.
    | [^\s:：]\s*\n\s*\n  # A paragraph ends, and no colon announces more.
    """,
    regex.VERBOSE,
)


class Verdict(NamedTuple):
    """A reply, and how much of the needle's answer it holds."""

    reply_ids: list[int]
    reply: str
    recall: float  # of all the answer's words, from 0 to 100
    distinctive_recall: float
    gated_recall: float  # whichever of the two the gate goes by

    @property
    def passed(self) -> bool:
        return self.gated_recall > PASS_MARK


def is_over(needle: Needle, reply: str, next_turns: Sequence[str] = ()) -> bool:
    """True once a reply has given its answer, right or wrong, or has begun another turn with one of `next_turns`.

    A line break alone ends nothing, since a model copies the haystack's wrapping into the middle of its sentences.
    """
    # The letter stands for what may follow: a reply of "4812" could still become "48123".
    holds_whole_answer = find_phrase(needle.answer, reply + "x", ignore_case=True)
    return bool(holds_whole_answer or _MOVED_ON.search(reply)) or any(x in reply.lstrip() for x in next_turns)


def reply_options(
    model: Transformer, tokenizer: Tokenizer, needles: Sequence[Needle], wording: Wording = ENGLISH
) -> dict[str, Any]:
    """Return the keywords of `generate_many` for prompts that ask for these needles, one each."""
    # A template may close a turn with plain text, and a model without one asks itself the next question.
    cue = wording.question_cue
    next_turns = [text for text in (tokenizer.turn_end().text, cue and f"\n{cue}") if text]

    def stop(needle: Needle, reply_ids: Sequence[int]) -> bool:
        return is_over(needle, _text(tokenizer, reply_ids), next_turns)

    return {
        "sampling": Sampling.greedy(),
        "end_ids": Ending(model, tokenizer).end_ids,
        "stop": [partial(stop, needle) for needle in needles],
    }


def judge(tokenizer: Tokenizer, needle: Needle, reply_ids: Sequence[int], gate: Gate = "distinctive") -> Verdict:
    """Measure how much of the needle's answer a reply holds. `gate` chooses the words that decide a pass."""
    reply = _text(tokenizer, reply_ids)
    plain = recall(words(needle.answer), reply)
    distinctive = recall(distinctive_words(needle.answer, needle.question), reply)
    return Verdict(list(reply_ids), reply, plain, distinctive, plain if gate == "paper" else distinctive)


def _text(tokenizer: Tokenizer, reply_ids: Sequence[int]) -> str:
    return tokenizer.decode(reply_ids, skip_special=True, mid_text=True)
