"""The text that key statistics are taken from: the user's, or the model's own."""

import random
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import torch

from minillm.analysis.facts import start_id
from minillm.analysis.records import FileRecord, Layout, Reader, holds_records, read_prose
from minillm.analysis.sweep import Sweep
from minillm.decoding import Sampling, generate_each
from minillm.errors import MinillmError
from minillm.model import Transformer
from minillm.text import Tokenizer

LENGTH = 48  # Prompts are short, so the keys that an edit must leave alone are those of early positions.
WITH_START_TOKEN = 16  # one text in this many
TOP_K = 200


def sample_texts(model: Transformer, tokenizer: Tokenizer, n_tokens: int, seed: int, sweep: Sweep) -> torch.Tensor:
    """Sample texts from the model, as ids [text, LENGTH]. Most begin with a capitalised word, which brings in names."""
    rng = random.Random(seed)
    count = -(-n_tokens // LENGTH)
    own_start = tokenizer.prompt("").ids
    vocabulary = range(min(tokenizer.vocab_size, model.config.vocab_size))
    drawn = (rng.choice(vocabulary) for _ in range(50 * count))
    words = (token for token in drawn if (word := tokenizer.decode([token]).strip()).isalpha() and not word.islower())
    start = start_id(model, tokenizer)
    openings = [[*own_start, next(words, start)] if number % WITH_START_TOKEN else [start] for number in range(count)]
    samplings = [Sampling(top_k=TOP_K, seed=rng.getrandbits(63)) for _ in openings]
    limits = [LENGTH - len(opening) for opening in openings]
    texts = {}
    for number, reply in generate_each(model, openings, max_tokens=limits, sampling=samplings, end_ids=()):
        texts[number] = openings[number] + reply.tokens
        sweep.progress("Sampling text", len(texts), count)
    return torch.tensor([texts[number] for number in range(count)], device="cpu")


def read_texts(path: Path, tokenizer: Tokenizer, n_tokens: int) -> list[list[int]]:
    """The corpus's first `n_tokens`, cut into short texts."""
    if holds_records(path):
        reader = Reader(path, Layout(["text"], is_published=lambda record: record.has("ctxs")), _passages)
        texts = _cut(chain.from_iterable(reader), tokenizer, n_tokens)
        reader.account.log()
    else:
        texts = _cut(filter(str.strip, read_prose(path)), tokenizer, n_tokens)
    if not texts:
        raise MinillmError(f"{path} holds no text")
    return texts


def _cut(passages: Iterable[str], tokenizer: Tokenizer, n_tokens: int) -> list[list[int]]:
    texts: list[list[int]] = []
    own_start = tokenizer.prompt("").ids
    left = n_tokens
    for passage in passages:
        ids = tokenizer.prompt(passage, start_token=False).ids[:left]
        texts += [own_start + ids[start : start + LENGTH] for start in range(0, len(ids), LENGTH)]
        if not (left := left - len(ids)):
            break
    return texts


def _passages(record: FileRecord) -> list[str]:
    return [each.text("text") for each in (record.records("ctxs") if record.has("ctxs") else [record])]
