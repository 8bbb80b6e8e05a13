"""The prompts that an edit is fitted on: the fact's own, and the same after a few words that the model samples."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle

import torch
from torch import Tensor

from minillm.analysis.facts import Cloze, Fact, encode, start_id
from minillm.decoding import Sampling, generate_many
from minillm.model import Transformer
from minillm.text import Tokenizer

PREFIX_TOKENS = (4, 9)  # taking turns


def sample_prefixes(model: Transformer, tokenizer: Tokenizer, count: int, seed: int) -> Tensor:
    """Sample short openings from the model, as token ids [prefix, token]."""
    samplings = [Sampling(top_k=5, seed=(seed * 1_000_003 + index) % 2**63) for index in range(count)]
    openings = [[start_id(model, tokenizer)]] * count
    replies = generate_many(model, openings, max_tokens=max(PREFIX_TOKENS), sampling=samplings, end_ids=())
    return torch.tensor([reply.tokens for reply in replies], device="cpu")


def spell_prefixes(tokenizer: Tokenizer, ids: Tensor) -> list[str]:
    """Decode sampled openings into sentences that can go before a prompt."""
    return [f"{tokenizer.decode(own[:n], skip_special=True)}. " for own, n in zip(ids.tolist(), cycle(PREFIX_TOKENS))]


def contexts(tokenizer: Tokenizer, fact: Fact, prefixes: Sequence[str], start: int) -> list[Cloze]:
    """Tokenize the fact's bare prompt, and then the same prompt after each prefix."""
    return [
        encode(tokenizer, replace(fact, before=prefix + fact.before), start, limit=None) for prefix in ("", *prefixes)
    ]


def essence(tokenizer: Tokenizer, fact: Fact, start: int) -> Cloze:
    """Return the prompt "SUBJECT is a". ROME keeps its prediction unchanged, against what it calls essence drift."""
    return encode(tokenizer, Fact("", fact.subject, " is a"), start, limit=None)
