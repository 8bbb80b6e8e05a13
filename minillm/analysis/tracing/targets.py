"""Which token of a target to measure.

A state of the prompt can bring back only the token that follows it. The later ones read the corrupted subject again, so
the joint probability of them all would hide the late site. Nor need the first tell anything: every year starts with 1.
"""

import math
from collections.abc import Sequence

from minillm.text import Tokenizer

DEPENDENT_LOSS = math.log(2)  # Corruption takes half of such a token's probability.


def first_dependent(tokenizer: Tokenizer, target: Sequence[int], losses: Sequence[float]) -> int:
    """Return the place of the target's first token that depends on what was corrupted, or of the one that most does.

    `losses` is each token's clean log-probability less its corrupted one. A bare space is passed over.
    """
    places = [place for place, token in enumerate(target) if not tokenizer.decode([token], mid_text=True).isspace()]
    return max(places or range(len(target)), key=lambda place: min(losses[place], DEPENDENT_LOSS))
