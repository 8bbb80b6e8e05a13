"""What tracing and editing share: facts, their tokens, and passes that compute only what a change can reach."""

from minillm.analysis.facts.cloze import Cloze, encode, encode_whole, start_id
from minillm.analysis.facts.fact import Fact
from minillm.analysis.facts.files import read_facts
from minillm.analysis.facts.passes import Likelihood, Recorded, Tails, likelihoods

__all__ = [
    "Cloze",
    "Fact",
    "Likelihood",
    "Recorded",
    "Tails",
    "encode",
    "encode_whole",
    "likelihoods",
    "read_facts",
    "start_id",
]
