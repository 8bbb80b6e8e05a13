"""Whether a reply is right."""

import re
import string
from collections.abc import Sequence
from functools import lru_cache

from minillm.analysis.words import find_phrase

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@lru_cache(maxsize=1 << 16)  # A passage is tested against many questions.
def normalised(text: str) -> str:
    """Return the text as answers are compared: in lower case, without punctuation, articles or extra spaces."""
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())


def holds_answer(text: str, answers: Sequence[str], whole_words: bool = False) -> bool:
    """True if the text contains one of the answers. The published measure matches inside words: "no" is in "not"."""
    text = normalised(text)
    wanted = filter(None, map(normalised, answers))
    return any(find_phrase(answer, text) if whole_words else answer in text for answer in wanted)


def first_line(reply: str) -> str:
    """Return the first line of a reply that is not blank."""
    return reply.strip().partition("\n")[0]
