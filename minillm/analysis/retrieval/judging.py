"""When a reply ends, and whether it holds the answer."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from minillm.analysis.options.retrieval import Gate
from minillm.analysis.retrieval.needles import Needle
from minillm.analysis.words import distinctive_words, recall, words
from minillm.decoding import Sampling
from minillm.endings import Ending
from minillm.model import Transformer
from minillm.text import Tokenizer

PASS_MARK = 50  # a trial passes with a recall strictly above this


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


def reply_options(model: Transformer, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the keywords of `generate` for a needle trial, whose reply is one greedy line."""
    return {"sampling": Sampling.greedy(), **Ending(model, tokenizer, one_line=True).keywords}


def judge(tokenizer: Tokenizer, needle: Needle, reply_ids: Sequence[int], gate: Gate = "distinctive") -> Verdict:
    """Measure how much of the needle's answer a reply holds. `gate` chooses the words that decide a pass."""
    reply = tokenizer.decode(reply_ids, skip_special=True, mid_text=True)
    plain = recall(words(needle.answer), reply)
    distinctive = recall(distinctive_words(needle.answer, needle.question), reply)
    return Verdict(list(reply_ids), reply, plain, distinctive, plain if gate == "paper" else distinctive)
