"""Whether a reply is right. Every command that asks a question with a known answer goes by `is_right`."""

import string
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import regex

from minillm.analysis.choices import chosen_option, chosen_verdict, option_of, verdict_of
from minillm.analysis.words import UNIT, folded, sentences

# A sentence is a copy if at least this share of its runs of three words are in the context. See docs/position.md.
COPIED_SHARE = 0.8
CUT_OFF_WORDS = 12  # A shorter copy without a full stop is a phrase, and was not cut off.

_NUMBER = r"(?:(?<![\p{L}\p{N}.%)\p{Pd}])[-−]?\.?)?\d++(?:[.,]\d++)*+"
# What is attached belongs to the term: 1.5 is not 1.5k, C is not C++, and Don is not in "don't".
_TERM = regex.compile(rf"({_NUMBER})([a-z][a-z\d]*)?|({UNIT}(?:'t\b|[+#]+(?!\w))?)")
_GROUPED_DIGITS = regex.compile(r"-?\d{1,3}(?:,\d\d)*(?:,\d{3})+(?:\.\d+)?")
_DECIMAL = regex.compile(r"(-?)(\d*)\.(\d*?)0*")
_INITIALS = regex.compile(r"(?<![\w'])\p{LC}(?:\. ?\p{LC}\b)+")
_FINISHED = regex.compile(r"\p{Sentence_Terminal}\W*$")
_POSSESSIVE = regex.compile(r"(?<=\w)'s\b")
_APOSTROPHE = regex.compile("[’‘ʼʻ`´]")
_ORDINAL_ENDINGS = ("st", "nd", "rd", "th")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def is_right(reply: str, answers: Sequence[str], *, context: str = "", question: str = "") -> bool:
    """True if the reply gives one of the answers: as whole words and numbers, or as the letter or verdict it chooses.

    An echo of the `context` or of the `question` gives no answer, whatever it holds.
    """

    def gives(answer: str) -> bool:
        if terms(reply) == terms(answer) and not option_of(answer):
            return True
        own = without_echo(reply, context, n_quotes=len(sentences(answer)))
        if (verdict := verdict_of(answer)) is not None:
            return chosen_verdict(_without_question(own, question), answer) is verdict
        if option := option_of(answer):
            return chosen_option(_without_question(own, question)) == option
        said = _spelled(own).replace(_spelled(question), " ? ") if terms(question) else _spelled(own)
        return _spelled_answer(answer) in said

    return any(map(gives, filter(is_usable, answers)))


def holds_answer(text: str, answers: Sequence[str]) -> bool:
    """True if a passage has one of the answers as whole words and numbers. None holds a letter, or yes or no."""
    return any(phrase in _spelled(text) for phrase in _phrases(tuple(answers)))


def has_substring(reply: str, answers: Sequence[str]) -> bool:
    """The published score (Liu et al. 2023), for comparing with papers. It finds "no" in "not", and credits an echo."""

    def normalised(text: str) -> str:
        return " ".join(regex.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())

    return any(answer in normalised(reply) for answer in map(normalised, answers) if answer)


def is_usable(answer: str) -> bool:
    """False for an answer without a word or a number, such as "*", which no reply can be judged by."""
    return bool(terms(answer))


def without_echo(reply: str, context: str, n_quotes: int = 1) -> str:
    """Return the reply without the sentences that it copies from the context, apart from the first `n_quotes`.

    To quote a sentence is to choose it, but a reply that copies on would come to any answer in the end. One that
    copies on from the context's very start has not even chosen the first.
    """
    if _is_cut_off_echo(reply, context):
        return ""
    parts = sentences(reply)
    if len(parts) <= n_quotes:
        return reply
    given = _triples(context)
    known = set(given)
    runs = list(map(_triples, parts))
    runs[-1] = runs[-1][:-1] or runs[-1]  # The reply may be cut off within its last word.
    shares = [sum(run in known for run in own) / max(len(own), 1) for own in runs]
    copies = [place for place, share in enumerate(shares) if share >= COPIED_SHARE]
    quotes, echoes = copies[:n_quotes], copies[n_quotes:]
    if not echoes:
        return reply
    quoted = " ".join(parts[place] for place in quotes)
    opening = _triples(f"{quoted} {parts[echoes[0]]}")[: len(terms(quoted)) + 1]
    dropped = copies if opening == given[: len(opening)] else echoes
    return "\n".join(part for place, part in enumerate(parts) if place not in dropped)


def terms(text: str) -> list[str]:
    """The words and numbers of a text as answers are compared: each spelled in one way, and without "the"."""
    plain = _POSSESSIVE.sub("", folded(_APOSTROPHE.sub("'", text)))
    plain = _INITIALS.sub(lambda initials: "".join(filter(str.isalpha, initials[0])), plain)
    return [
        word or _number(digits) + ("" if ending in _ORDINAL_ENDINGS else ending)
        for digits, ending, word in _TERM.findall(plain)
        if word != "the"
    ]


def first_line(reply: str) -> str:
    """Return the first line of a reply that is not blank."""
    return reply.strip().partition("\n")[0]


def _without_question(reply: str, question: str) -> str:
    """A choice is read from the reply's own spelling and punctuation, so the copy is cut from the text itself."""
    copy = r"\s+".join(map(regex.escape, question.split()))
    return regex.sub(copy, "…", reply, flags=regex.IGNORECASE) if copy else reply


def _is_cut_off_echo(reply: str, context: str) -> bool:
    """True for a long copy of the context's very start that stops in mid-sentence, as only the limit stops it."""
    copied = reply.strip().rstrip("\ufffd")  # The cut may fall within a character.
    said = terms(copied)[:-1]
    if len(said) < CUT_OFF_WORDS or _FINISHED.search(copied) or not _spelled(context).startswith(f" {' '.join(said)} "):
        return False
    return terms(copied) != terms(sentences(context)[0])


def _number(written: str) -> str:
    """Spell a number in one way: 1,500.0 is 1500, .50 is 0.5, and every script's digits are 0 to 9."""
    number = "".join(str(unicodedata.decimal(sign, sign)) for sign in written).replace("−", "-")
    if _GROUPED_DIGITS.fullmatch(number):
        number = number.replace(",", "")
    if decimal := _DECIMAL.fullmatch(number):
        sign, whole, fraction = decimal.groups()
        return f"{sign}{whole or 0}.{fraction}".removesuffix(".")
    return number


@lru_cache(maxsize=1 << 16)  # A passage is tested against many questions.
def _spelled(text: str) -> str:
    """The terms with a space on both sides of each, so that `in` finds whole ones only."""
    return f" {' '.join(terms(text))} "


def _spelled_answer(answer: str) -> str:
    """An answer's leading article need not be given. A later one may be a letter, as in "vitamin A"."""
    first, *others = terms(answer)
    return f" {' '.join(others if others and first in ('a', 'an') else [first, *others])} "


@lru_cache(maxsize=16)
def _phrases(answers: tuple[str, ...]) -> list[str]:
    return [_spelled_answer(x) for x in answers if is_usable(x) and verdict_of(x) is None and not option_of(x)]


def _triples(text: str) -> list[tuple[str, ...]]:
    found = terms(text)
    return list(zip(found, found[1:], found[2:], strict=False))
