"""Other subjects for a fact's prompt, on which an edit's damage is measured. They come from the model's vocabulary.

An edit is keyed on the subject's last token, so it spreads first to subjects that end alike: from Marie Curie to Pierre
Curie. Such a near subject is the same ending after another word.
"""

import random
import unicodedata
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import regex
from torch import Tensor

import minillm_kernels as kernels
from minillm.analysis.facts import Fact
from minillm.analysis.words import folded, words
from minillm.decoding import score_many
from minillm.model import Transformer
from minillm.text import Tokenizer
from minillm.text.spelling import spell

N_SUBJECTS = 8  # of each kind
N_CANDIDATES = 128  # The model chooses the near subjects among this many.
N_RELATED = 1000  # The words that are this near the subject are not drawn as unrelated, unless there are few others.
_LETTERS = regex.compile(r"\p{L}[\p{L}\p{M}]*")


class Others(NamedTuple):
    """Subjects that an edit of one fact should not move."""

    near: list[str]
    unrelated: list[str]


class _Word(NamedTuple):
    token: int
    text: str
    style: tuple[str, bool]
    is_whole: bool


class SubjectFinder:
    """Finds other subjects in any script that the vocabulary has words of, and takes what words it has otherwise."""

    def __init__(self, model: Transformer, tokenizer: Tokenizer, start: int, seed: int) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.start = start
        self.seed = seed

    def others(self, fact: Fact, edited: Collection[str] = ()) -> Others:
        """Return near and unrelated subjects for a fact. None is in `edited`, the subjects that are meant to move."""
        head, ending = self._split(fact.subject)
        own = {*words(f"{fact.subject} {head} {fact.target}"), folded(head)}
        alike = [word for word in self._words_like(head) if folded(word) not in own]

        def allowed(subjects: list[str]) -> list[str]:
            return [each for each in dict.fromkeys(subjects) if each != fact.subject and each not in edited]

        openers = [word for word in alike[:N_CANDIDATES] if allowed([word + ending])]
        near = [word + ending for word in self._likeliest_before(ending, openers)[:N_SUBJECTS]]

        far = alike[min(N_RELATED, len(alike) // 2) :]
        rng = random.Random(f"{self.seed} {fact.subject}")
        n_words = min(len(fact.subject.split()), 2, len(far))
        drawn = [" ".join(rng.sample(far, n_words)) for _ in range(4 * N_SUBJECTS * bool(far))]
        return Others(near, [each for each in allowed(drawn) if each not in near][:N_SUBJECTS])

    def _split(self, subject: str) -> tuple[str, str]:
        """Split a subject before its last word. One word is split between its tokens, and one token is not split."""
        head = subject.rsplit(maxsplit=1)[0]
        if head == subject:
            pieces = spell(self.tokenizer, self.tokenizer.encode(f" {subject}", start_token=False), mid_text=True)
            texts = [piece.text.strip() for piece in pieces if piece.text.strip()]
            if len(texts) > 1:
                head = subject[: len("".join(texts[: len(texts) // 2]))]
        return head, subject[len(head) :]

    def _words_like(self, head: str) -> list[str]:
        """Return words of the vocabulary, starting with those whose embeddings are nearest to a token of `head`.

        They are whole words of the head's script and letter case, as far as the vocabulary has enough of those.
        """
        last_word = head.split()[-1]
        style = _style(last_word)
        whole = [word for word in self._vocabulary if word.is_whole]
        pools = [[word for word in whole if word.style == style], whole]
        pool = next((each for each in pools if len(each) >= 2 * N_SUBJECTS), self._vocabulary)

        embeddings = self.model.token_embed.weight.detach()
        tokens = self.tokenizer.encode(f" {last_word}", start_token=False)
        cosines = kernels.linear(embeddings[tokens], embeddings, None).cpu() / self._norms / self._norms[tokens, None]
        nearness = cosines.amax(0).tolist()
        return list(dict.fromkeys(word.text for word in sorted(pool, key=lambda word: -nearness[word.token])))

    def _likeliest_before(self, ending: str, openers: list[str]) -> list[str]:
        """Sort words by how likely the model finds the ending after each, which puts names that it knows first."""
        if not ending or not openers:
            return openers
        pairs = []
        for word in openers:
            spelled = self.tokenizer.prompt(f" {word}{ending}", start_token=False)
            first = spelled.span_at(1 + len(word), len(spelled.text)).start
            pairs.append(([self.start, *spelled.ids[:first]], spelled.ids[first:]))
        scores = score_many(self.model, pairs)
        log_probability = {word: float(each.log_probs.sum()) for word, each in zip(openers, scores, strict=True)}
        return sorted(openers, key=lambda word: -log_probability[word])

    @cached_property
    def _vocabulary(self) -> list[_Word]:
        found = []
        for token in range(min(self.tokenizer.vocab_size, self.model.config.vocab_size)):
            spelled = self.tokenizer.decode([token], skip_special=True, mid_text=True)
            if _LETTERS.fullmatch(text := spelled.removeprefix(" ")):
                # Where letters have a case, words have a space before them, and the shortest are mostly syllables.
                is_whole = text.upper() == text.lower() or (spelled != text and len(text) > 2)
                found.append(_Word(token, text, _style(text), is_whole))
        return found

    @cached_property
    def _norms(self) -> Tensor:
        norms: Tensor = self.model.token_embed.weight.detach().norm(dim=1)
        return norms.float().cpu().clamp(min=1e-12)


def _style(word: str) -> tuple[str, bool]:
    """Return a word's script, which starts the Unicode name of its first letter, and whether that is a capital."""
    return unicodedata.name(word[0], "").partition(" ")[0], word[0].isupper()
