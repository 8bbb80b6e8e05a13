"""What tracing and editing share: facts, their tokens, and how likely a model finds them."""

from minillm.analysis.facts.cloze import MAX_TOKENS, Cloze, encode, encode_whole, start_id
from minillm.analysis.facts.fact import Fact, Neighbour
from minillm.analysis.facts.files import read_facts
from minillm.analysis.facts.likelihood import Likelihood, likelihoods

__all__ = [
    "MAX_TOKENS",
    "Cloze",
    "Fact",
    "Likelihood",
    "Neighbour",
    "encode",
    "encode_whole",
    "likelihoods",
    "read_facts",
    "start_id",
]
