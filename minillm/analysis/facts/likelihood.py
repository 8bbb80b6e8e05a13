"""How likely the model finds a fact's target."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from minillm.analysis.facts.cloze import Cloze
from minillm.decoding import score_many
from minillm.model import Transformer

# A small model's first choice is often "the", with the right answer close behind. That is still knowing the fact.
KNOWN_PROBABILITY = 0.05


class Likelihood(NamedTuple):
    """How likely the model finds a target after its prompt."""

    log_probability: float  # of all the target's tokens
    likeliest: list[int]  # the model's first choice at each of them
    is_greedy: bool  # those choices are the target

    @property
    def probability(self) -> float:
        return math.exp(self.log_probability)

    @property
    def is_known(self) -> bool:
        """True if the model would write the target, or gives it at least KNOWN_PROBABILITY."""
        return self.is_greedy or self.probability >= KNOWN_PROBABILITY

    @property
    def per_token(self) -> float:
        return self.log_probability / len(self.likeliest)


def likelihoods(model: Transformer, clozes: Sequence[Cloze]) -> list[Likelihood]:
    """Return the likelihood of each cloze's target. All are scored in one batch."""
    scores = score_many(model, [(cloze.prompt, cloze.target) for cloze in clozes])
    return [Likelihood(float(each.log_probs.sum()), each.likeliest, each.likeliest == each.tokens) for each in scores]
