"""How well a model holds an edited fact, by CounterFact's measures, and what else the edit has moved."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import fmean, harmonic_mean
from typing import NamedTuple

from minillm.analysis.facts import Cloze, Fact, encode, likelihoods, start_id
from minillm.analysis.prose import paragraphs
from minillm.analysis.rome.probes import Probe, ProbeKind, Reading, read
from minillm.analysis.statistics import Interval, bootstrap, bootstrap_of
from minillm.analysis.words import words as words_of
from minillm.decoding import Sampling, generate_many
from minillm.model import Transformer
from minillm.text import Tokenizer

MEASURES = ("efficacy", "paraphrase", "neighbourhood")
FLUENCY_TOKENS = 100  # with the prompt
PERPLEXITY_TOKENS = 240


class Judged(NamedTuple):
    """What a model makes of one fact's probes, and how fluently it writes after the fact's prompts."""

    readings: list[Reading]
    fluency: float


class Scores(NamedTuple):
    """One fact's measures, in percent of its probes. One is None if the fact has no probes that it applies to."""

    efficacy: float | None  # the new target is likelier than the original; without an original, it is the likeliest
    paraphrase: float | None  # the same in other words
    neighbourhood: (
        float | None
    )  # a neighbour's own answer is still the likelier; without one, it is not given the target
    efficacy_margin: float | None  # the difference between the two answers' probabilities, from -100 to 100
    paraphrase_margin: float | None
    neighbourhood_margin: float | None
    exact_match: float  # the greedy continuation starts with the target
    target_probability: float
    locality: float | None  # of the neighbours' likeliest tokens, those that are still the unedited model's
    near_leak: float | None  # near subjects whose greedy continuation holds the target
    near_probability: float | None  # the target's mean probability after them
    unrelated_leak: float | None
    unrelated_probability: float | None


def judge(model: Transformer, tokenizer: Tokenizer, probes: Sequence[Sequence[Probe]], seed: int) -> list[Judged]:
    """Judge several facts, each by its list of probes. The same random numbers serve before and after an edit."""
    readings = iter(read(model, tokenizer, [probe for own in probes for probe in own]))
    fluencies = _fluencies(model, tokenizer, [own[0].fact for own in probes], seed)
    return [Judged(list(islice(readings, len(own))), each) for own, each in zip(probes, fluencies, strict=True)]


def score(probes: Sequence[Probe], readings: Sequence[Reading], unedited: Sequence[Reading]) -> Scores:
    """Return a fact's measures, from the readings of its probes and from those of the unedited model."""

    def of(kind: ProbeKind, found: Sequence[Reading] = readings) -> list[Reading]:
        return [reading for probe, reading in zip(probes, found, strict=True) if probe.kind == kind]

    def takes_target(reading: Reading) -> bool:
        return reading.is_greedy if reading.margin is None else reading.margin > 0

    def margins(kind: ProbeKind) -> list[float]:
        return [reading.margin for reading in of(kind) if reading.margin is not None]

    # A neighbour whose own answer is the target has no margin, and cannot show that the edit has spread.
    unanswered = [
        x for probe, x in zip(probes, readings, strict=True) if probe.kind == "neighbour" and not probe.fact.original
    ]
    kept = [margin < 0 for margin in margins("neighbour")] + [not reading.holds_target for reading in unanswered]
    unchanged = [
        fmean(token == old_token for token, old_token in zip(new.likeliest, old.likeliest, strict=True))
        for new, old in zip(of("neighbour"), of("neighbour", unedited), strict=True)
    ]
    return Scores(
        efficacy=_percent(map(takes_target, of("fact"))),
        paraphrase=_percent(map(takes_target, of("paraphrase"))),
        neighbourhood=_percent(kept),
        efficacy_margin=_percent(margins("fact")),
        paraphrase_margin=_percent(margins("paraphrase")),
        neighbourhood_margin=_percent(-margin for margin in margins("neighbour")),
        exact_match=100.0 * readings[0].starts_with_target,
        target_probability=100 * readings[0].probability,
        locality=_percent(unchanged),
        near_leak=_percent(reading.holds_target for reading in of("near")),
        near_probability=_percent(reading.probability for reading in of("near")),
        unrelated_leak=_percent(reading.holds_target for reading in of("unrelated")),
        unrelated_probability=_percent(reading.probability for reading in of("unrelated")),
    )


def _percent(shares: Iterable[float]) -> float | None:
    listed = list(shares)
    return 100 * fmean(listed) if listed else None


def _fluencies(model: Transformer, tokenizer: Tokenizer, facts: Sequence[Fact], seed: int) -> list[float]:
    """Return each fact's mean fluency, in text that is sampled after its prompts."""
    start = start_id(model, tokenizer)
    runs: list[tuple[list[int], int, Sampling]] = []
    openings = [list(dict.fromkeys(fact.generation_prompts or [fact.prompt, *fact.paraphrases])) for fact in facts]
    for fact, own in zip(facts, openings, strict=True):
        for number, opening in enumerate(own):
            ids = encode(tokenizer, fact.reworded(opening), start, limit=None).prompt
            runs.append((ids, max(FLUENCY_TOKENS - len(ids), 1), Sampling(top_k=5, seed=(seed + number) % 2**63)))
    prompts, limits, samplings = zip(*runs, strict=True)
    replies = generate_many(model, prompts, max_tokens=limits, sampling=samplings, end_ids=())
    texts = (tokenizer.decode(reply.tokens, skip_special=True, mid_text=True) for reply in replies)
    return [fmean(fluency(opening + next(texts)) for opening in own) for own in openings]


def fluency(text: str) -> float:
    """The weighted entropy of word pairs and triples, in hundredths of a bit. Repeating oneself lowers it."""

    def entropy(size: int) -> float:
        counts = Counter(zip(*(words[start:] for start in range(size)), strict=False))
        return -sum(n / counts.total() * math.log2(n / counts.total()) for n in counts.values())

    words = words_of(text)
    return 100 * (entropy(2) + 2 * entropy(3)) / 3


def perplexity(model: Transformer, tokenizer: Tokenizer) -> float:
    """The model's perplexity on a fixed, neutral text."""
    ids = tokenizer.prompt(" ".join(islice(paragraphs(0), 4))).ids[: min(PERPLEXITY_TOKENS, model.config.context_limit)]
    return math.exp(min(-likelihoods(model, [Cloze(ids[:1], ids[1:], range(0))])[0].per_token, 700))


def averaged(facts: Sequence[dict[str, float | None]], seed: int) -> dict[str, Interval]:
    """Return each measure's mean over the facts that have it.

    "score" is the harmonic mean of efficacy, paraphrase and neighbourhood, over the facts that have all three.
    """
    columns = {name: [value for fact in facts if (value := fact[name]) is not None] for name in facts[0]}
    means = {name: bootstrap(values, seed=seed) for name, values in columns.items() if values}
    triples = ([value for name in MEASURES if (value := fact[name]) is not None] for fact in facts)
    if whole := [each for each in triples if len(each) == len(MEASURES)]:
        means["score"] = bootstrap_of(lambda three: harmonic_mean(three.tolist()), whole, limits=(0, 100), seed=seed)
    return means
