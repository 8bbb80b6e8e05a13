"""From prompts to replies: sampling, drafts and the shared-prefix runner."""

from minillm.decoding.generation import generate, observe, stream
from minillm.decoding.reply import Generation, Step
from minillm.decoding.runner import generate_each, generate_many
from minillm.decoding.sampling import Sampling, end_ids_of

__all__ = [
    "Generation",
    "Sampling",
    "Step",
    "end_ids_of",
    "generate",
    "generate_each",
    "generate_many",
    "observe",
    "stream",
]
