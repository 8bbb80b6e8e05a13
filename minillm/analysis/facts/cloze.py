"""A fact as tokens. The prompt and the target are encoded as one text, and spans come from its offsets."""

from collections.abc import Sequence
from typing import NamedTuple

import regex

from minillm.analysis.facts.fact import Fact
from minillm.analysis.words import UNSPACED_ENDING
from minillm.errors import MinillmError
from minillm.model import Transformer
from minillm.text import Tokenizer

MAX_TOKENS = 256  # of a prompt with its target; a trace's work grows with the square of it
# No space follows an opening mark, or the letters and punctuation of a script that has none.
_TAKES_NO_SPACE = regex.compile(
    rf"""(?:[\s(\[{{“‘/\-\p{{Tibetan}}\u3000-\u303f・\uff00-\uffef]|{UNSPACED_ENDING}|\s["'$])\Z"""
)


class Cloze(NamedTuple):
    """A fact as a fill-in-the-blank test: the prompt's tokens, the target's, and where the subject is in the prompt."""

    prompt: list[int]
    target: list[int]
    subject: range
    start_added: bool = False

    @property
    def ids(self) -> list[int]:
        """The tokens that the model is fed. The last len(target) of them predict the target's tokens."""
        return self.prompt + self.target[:-1]

    def at(self, place: int) -> "Cloze":
        """Return the test of one of the target's tokens. Those before it join the prompt."""
        return self._replace(prompt=self.prompt + self.target[:place], target=[self.target[place]])


def encode(tokenizer: Tokenizer, fact: Fact, start: int | None = None, limit: int | None = MAX_TOKENS) -> Cloze:
    """Tokenize a fact. If the subject would be just the first token, the token `start` is put before it.

    `limit` is for users' facts. Prompts that are made from one that has passed it need none.
    """
    text = fact.prompt
    target = fact.target or ""
    if target and not target[0].isspace() and not _TAKES_NO_SPACE.search(text):
        target = f" {target}"
    if text.endswith(" "):  # tokenizers put a space at the start of the next word
        text = text.rstrip(" ")
        target = target and f" {target.lstrip(' ')}"
    prompt = tokenizer.prompt(text)
    joined = tokenizer.prompt(text + target).ids
    if joined[: len(prompt.ids)] == prompt.ids:
        target_ids = joined[len(prompt.ids) :]
    else:  # One token would span both. A model that is given the prompt has to spell the target without it.
        alone = tokenizer.prompt(f"\n{target}", start_token=False)
        target_ids = [alone.ids[index] for index in alone.span_at(1, len(alone.text))]
    if target and not target_ids:
        raise MinillmError(f"the tokenizer drops the target {target!r}")
    if limit and (length := len(prompt.ids) + len(target_ids)) > limit:
        raise MinillmError(f"{text[:40]!r}… has {length:,} tokens with its target, and the limit is {limit}")
    subject = prompt.span_at(len(fact.before), len(fact.before + fact.subject)) if fact.subject else range(0)
    if start is not None and subject == range(1):
        return Cloze([start, *prompt.ids], target_ids, range(1, 2), start_added=True)
    return Cloze(prompt.ids, target_ids, subject)


def encode_whole(tokenizer: Tokenizer, facts: Sequence[Fact], start: int) -> list[Cloze]:
    """Tokenize facts, and refuse any that is too long or lacks a subject or a target."""
    clozes = [encode(tokenizer, fact, start) for fact in facts]
    if not clozes or not all(cloze.target and cloze.subject for cloze in clozes):
        raise MinillmError("give one or more facts, each with a subject and a target")
    return clozes


def start_id(model: Transformer, tokenizer: Tokenizer) -> int:
    """Return the token that opens a document. If the tokenizer adds none, use the token that separates documents."""
    separator = tokenizer.encode("<|endoftext|>", start_token=False)
    choices = [
        *tokenizer.prompt("").ids,
        *(separator if len(separator) == 1 else []),
        model.generation_defaults.get("bos_token_id"),
        tokenizer.end_id,
    ]
    return next((each for each in choices if isinstance(each, int)), tokenizer.encode("\n", start_token=False)[-1])
