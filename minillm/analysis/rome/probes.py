"""The prompts on which an edit is judged, and what the model makes of each."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from minillm.analysis.answers import is_right, is_usable
from minillm.analysis.facts import Fact, encode, likelihoods, start_id
from minillm.analysis.rome.subjects import Others
from minillm.decoding import Sampling, generate_many
from minillm.model import Transformer
from minillm.text import Tokenizer

SHOWN_TOKENS = 12
TOKENS_PAST_TARGET = 2  # They tell whether the target's last word or number goes on, as "Rome" does in "Romeo".

ProbeKind = Literal["fact", "paraphrase", "neighbour", "near", "unrelated"]


class Probe(NamedTuple):
    """A prompt with the edit's target. Its `original` is its right answer without the edit, where that is known."""

    kind: ProbeKind
    fact: Fact


class Reading(NamedTuple):
    """What the model makes of a probe."""

    probability: float  # of the whole target
    is_greedy: bool  # each of the target's tokens is the likeliest
    margin: float | None  # the target's probability per token less the original's; None without another original
    likeliest: list[int]  # the first choice at each of the original's tokens, or else just after the prompt
    text: str  # the greedy continuation
    starts_with_target: bool
    holds_target: bool


def probes_of(fact: Fact, others: Others | None = None) -> list[Probe]:
    """Return a fact's probes, starting with its own prompt."""
    probes = [Probe("fact", fact)]
    probes += [Probe("paraphrase", replace(fact.reworded(each), original=fact.original)) for each in fact.paraphrases]
    for prompt, answer in fact.answered_neighbours:
        probes.append(Probe("neighbour", Fact(prompt, "", "", fact.target, answer)))
    if others:
        probes += [Probe("near", Fact(fact.before, each, fact.after, fact.target)) for each in others.near]
        probes += [Probe("unrelated", Fact(fact.before, each, fact.after, fact.target)) for each in others.unrelated]
    return probes


def check_lengths(tokenizer: Tokenizer, fact: Fact) -> None:
    """Refuse a fact if any of its prompts is too long with its answer."""
    probes = [*(probe.fact for probe in probes_of(fact)), *map(fact.reworded, fact.generation_prompts)]
    for probe in probes:
        for answer in filter(None, (probe.target, probe.original)):
            encode(tokenizer, replace(probe, target=answer))


def read(model: Transformer, tokenizer: Tokenizer, probes: Sequence[Probe]) -> list[Reading]:
    """Score each probe's target and original, and let the model continue its prompt."""
    start = start_id(model, tokenizer)
    facts = [probe.fact for probe in probes]
    clozes = [encode(tokenizer, fact, start, limit=None) for fact in facts]
    originals = {
        number: encode(tokenizer, replace(fact, target=fact.original), start, limit=None)
        for number, fact in enumerate(facts)
        if fact.original
    }
    found = likelihoods(model, [*clozes, *originals.values()])
    of_original = dict(zip(originals, found[len(clozes) :], strict=True))
    limits = [max(SHOWN_TOKENS, len(cloze.target) + TOKENS_PAST_TARGET) for cloze in clozes]
    prompts = [cloze.prompt for cloze in clozes]
    replies = generate_many(model, prompts, max_tokens=limits, sampling=Sampling.greedy(), end_ids=())

    def says(tokens: list[int], target: str) -> bool:
        return is_right(tokenizer.decode(tokens, mid_text=True), [target])

    readings = []
    for number, (fact, cloze, reply) in enumerate(zip(facts, clozes, replies, strict=True)):
        assert fact.target
        target = found[number]
        original = of_original.get(number)
        margin = None
        if original and originals[number].target != cloze.target:
            margin = math.exp(target.per_token) - math.exp(original.per_token)
        opening = reply.tokens[: len(cloze.target) + TOKENS_PAST_TARGET]
        is_whole = says(opening, fact.target) or not is_usable(fact.target)  # A sign, such as "+", has no word to end.
        starts_with_target = opening[: len(cloze.target)] == cloze.target and is_whole
        readings.append(
            Reading(
                probability=target.probability,
                is_greedy=target.is_greedy,
                margin=margin,
                likeliest=original.likeliest if original else reply.tokens[:1],
                text=tokenizer.decode(reply.tokens, mid_text=True),
                starts_with_target=starts_with_target,
                holds_target=starts_with_target or says(reply.tokens, fact.target),
            )
        )
    return readings
