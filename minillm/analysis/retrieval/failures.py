"""When a model fails to find the needle, and what its retrieval heads do then."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minillm.analysis.retrieval.outcomes import Outcome
from minillm.analysis.statistics import Interval, bootstrap
from minillm.model import Head


class PassRate(NamedTuple):
    """How many trials of one length passed."""

    length: int  # haystack tokens
    n_trials: int
    n_passed: int
    percent: Interval


class NeedleAttention(NamedTuple):
    """Some heads' attention on the answer, from 0 to 1, in either the trials that passed or those that failed."""

    n_trials: int
    by_head: Interval  # of arrays, in the order of the heads
    mean: Interval  # over the heads


def pass_rates(outcomes: Sequence[Outcome], seed: int) -> list[PassRate]:
    """Return the pass rate at each length, from the shortest. Trials without a reply have none."""
    by_length: dict[int, list[Outcome]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.verdict:
            by_length[outcome.trial.length].append(outcome)
    rates = []
    for length, own in sorted(by_length.items()):
        needles = [each.trial.needle for each in own]
        percent = bootstrap([100 * each.passed for each in own], needles, seed=seed, limits=(0, 100))
        rates.append(PassRate(length, len(own), sum(each.passed for each in own), percent))
    return rates


def needle_attention(outcomes: Sequence[Outcome], heads: Sequence[Head], seed: int) -> dict[str, NeedleAttention]:
    """Return these heads' attention under "passed" and under "failed", for whichever of the two has any trials."""
    found = {}
    for name, passed in (("passed", True), ("failed", False)):
        own = [each for each in outcomes if each.passed == passed]
        weights = np.array([[each.attention[head] for head in heads] for each in own if each.attention is not None])
        if weights.size:
            needles = [each.trial.needle for each in own]
            by_head = bootstrap(weights, needles, seed=seed, limits=(0, 1))
            mean = bootstrap(weights.mean(1), needles, seed=seed, limits=(0, 1))
            found[name] = NeedleAttention(len(own), by_head, mean)
    return found
