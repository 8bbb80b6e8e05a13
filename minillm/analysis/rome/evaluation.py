"""How well a model holds a fact, by CounterFact's measures and by what it writes."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean, harmonic_mean
from typing import NamedTuple

import numpy as np

from minillm.analysis.facts import Cloze, Fact, encode, likelihoods, start_id
from minillm.analysis.prose import paragraphs
from minillm.analysis.statistics import Interval, bootstrap, resampled_means
from minillm.analysis.words import words as words_of
from minillm.decoding import Sampling, generate_many
from minillm.model import Transformer
from minillm.text import Tokenizer

MEASURES = ("efficacy", "paraphrase", "neighbourhood")
FLUENCY_TOKENS = 100  # with the prompt
SHOWN_TOKENS = 12
PERPLEXITY_TOKENS = 240


class Scores(NamedTuple):
    """CounterFact's measures for one fact, in percent of its prompts. One is None if it has no such prompts."""

    efficacy: float  # the new target is likelier than the original; without an original, it is the likeliest
    paraphrase: float | None  # the same in other words
    neighbourhood: float | None  # for other subjects, the original is still the likelier
    efficacy_margin: float  # the difference between the two probabilities, from -100 to 100
    paraphrase_margin: float | None
    neighbourhood_margin: float | None


class Writing(NamedTuple):
    """What the model writes after a fact's prompt."""

    text: str  # the greedy continuation of the prompt
    exact_match: float  # 100 if it starts with the target's tokens
    fluency: float


def score(model: Transformer, tokenizer: Tokenizer, fact: Fact) -> Scores:
    """Compare the probabilities of the new and the original answer, on each kind of prompt that the fact has."""
    start = start_id(model, tokenizer)
    neighbours = [(Fact(prompt, "", ""), answer, fact.target) for prompt, answer in fact.answered_neighbours if answer]
    groups = [
        [(fact, fact.target, fact.original)],
        [(fact.reworded(prompt), fact.target, fact.original) for prompt in fact.paraphrases],
        neighbours,
    ]
    clozes = [
        encode(tokenizer, replace(prompt, target=answer), start)
        for group in groups
        for prompt, *answers in group
        for answer in filter(None, answers)
    ]
    found = iter(likelihoods(model, clozes))
    successes: list[float | None] = []
    margins: list[float | None] = []
    for group in groups:
        pairs = [(next(found), next(found) if rival else None) for _, _, rival in group]
        wins = [wanted.per_token > other.per_token if other else wanted.is_greedy for wanted, other in pairs]
        gaps = [math.exp(wanted.per_token) - (math.exp(other.per_token) if other else 0) for wanted, other in pairs]
        successes.append(100 * fmean(wins) if pairs else None)
        margins.append(100 * fmean(gaps) if pairs else None)
    return Scores._make(successes + margins)


def write(model: Transformer, tokenizer: Tokenizer, facts: Sequence[Fact], seed: int) -> list[Writing]:
    """Let the model continue each fact's prompts. The same random numbers serve before and after an edit."""
    start = start_id(model, tokenizer)
    runs: list[tuple[list[int], int, Sampling]] = []
    clozes = [encode(tokenizer, fact, start) for fact in facts]
    openings = [list(dict.fromkeys(fact.generation_prompts or [fact.prompt, *fact.paraphrases])) for fact in facts]
    for fact, cloze, own in zip(facts, clozes, openings, strict=True):
        runs.append((cloze.prompt, max(SHOWN_TOKENS, len(cloze.target)), Sampling.greedy()))
        for number, opening in enumerate(own):
            ids = encode(tokenizer, fact.reworded(opening), start).prompt
            runs.append((ids, max(FLUENCY_TOKENS - len(ids), 1), Sampling(top_k=5, seed=(seed + number) % 2**63)))
    prompts, limits, samplings = zip(*runs, strict=True)
    replies = (
        reply.tokens for reply in generate_many(model, prompts, max_tokens=limits, sampling=samplings, end_ids=())
    )
    writings = []
    for cloze, own in zip(clozes, openings, strict=True):
        greedy = next(replies)
        texts = [opening + tokenizer.decode(next(replies), skip_special=True, mid_text=True) for opening in own]
        is_exact = greedy[: len(cloze.target)] == cloze.target
        writings.append(Writing(tokenizer.decode(greedy, mid_text=True), 100.0 * is_exact, fmean(map(fluency, texts))))
    return writings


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


def averaged(facts: Sequence[tuple[Scores, Writing]], seed: int) -> dict[str, Interval]:
    """Return each measure's mean over the facts that have it.

    "score" is the harmonic mean of efficacy, paraphrase and neighbourhood, over the facts that have all three.
    """
    rows = [scores._asdict() | writing._asdict() for scores, writing in facts]
    columns = {name: [row[name] for row in rows if row[name] is not None] for name in rows[0] if name != "text"}
    means = {name: bootstrap(values, seed=seed) for name, values in columns.items() if values}
    if whole := [scores[:3] for scores, _ in facts if None not in scores]:
        table = np.array(whole)
        low, high = np.quantile(list(map(harmonic_mean, resampled_means(table, seed=seed).tolist())), [0.025, 0.975])
        means["score"] = Interval(float(harmonic_mean(table.mean(0).tolist())), float(low), float(high))
    return means
