"""Measurements that help to explain a study's accuracy: where attention goes, and next-word accuracy."""

import math
from collections.abc import Sequence

import numpy as np
import regex
import torch
from torch import Tensor

from minillm.analysis.position.methods import Experiment
from minillm.analysis.position.prompts import CasePrompt, write
from minillm.analysis.position.relevance import last_row
from minillm.analysis.position.result import Attention, Floats
from minillm.analysis.position.task import Item, Position
from minillm.analysis.statistics import Interval, bootstrap
from minillm.analysis.words import UNIT
from minillm.decoding import Generation, Sampling
from minillm.model import Head

N_COPIES = 20
N_REPEATED = 4
WORDS_PER_TEXT = 8


def read_row(prompt: CasePrompt, row: Tensor, heads: Sequence[Head], n_slots: int) -> list[Tensor]:
    """Reduce the last token's attention [layer, head, key] to the first four fields of `Attention`, for one prompt.

    Prompts may differ in their number of documents, so neighbouring documents are averaged into `n_slots` groups.
    """
    by_document = torch.stack([row[..., span.start : span.stop].sum(-1) for span in prompt.spans], -1)
    slots = torch.stack([part.mean(-1) for part in by_document.mean(1).tensor_split(n_slots, -1)], -1)
    gold = by_document[..., list(prompt.case.gold)].sum(-1)
    return [slots, gold.mean(), gold[tuple(zip(*heads, strict=True))].mean(), row[..., 0].mean()]


def attention_of(rows: Sequence[list[Tensor]], n_positions: int, repeated: Floats) -> Attention:
    """Combine what `read_row` gave for every prompt. The rows go item by item, and within an item by position."""

    def by_item_and_position(field: Sequence[Tensor]) -> Floats:
        table = np.array([x.numpy() for x in field], dtype=float)
        return table.reshape(-1, n_positions, *table.shape[1:])

    slots, gold, retrieval_gold, sink = map(by_item_and_position, zip(*rows, strict=True))
    return Attention(slots.mean(0), gold, retrieval_gold, sink, repeated)


def repeated_document(experiment: Experiment, items: Sequence[Item]) -> Floats:
    """Return the attention on each copy of one repeated document. Only position sets them apart (He et al. 2024)."""
    stride = math.ceil(len(items) / N_REPEATED)
    cases = [next(iter(item.cases.values())) for item in items[::stride]]
    count = min(N_COPIES, *(len(case.documents) for case in cases))
    shortest = [min(case.documents, key=lambda document: len(document.title + document.text)) for case in cases]
    prompts = [
        write(experiment.tokenizer, case._replace(documents=[one] * count), numbered=False)
        for case, one in zip(cases, shortest, strict=True)
    ]

    def by_copy(index: int, reply: Generation) -> list[float]:
        return [float(reply.focus[..., span.start : span.stop].sum(-1).mean()) for span in prompts[index].spans]

    ids = [prompt.ids for prompt in prompts]
    found = experiment.sweep.generate(
        "Repeated document", experiment.model, ids, by_copy, max_tokens=1, watch=list(map(last_row, ids))
    )
    return np.asarray(np.mean(found, 0))


def next_word_accuracy(experiment: Experiment, items: Sequence[Item], seed: int) -> dict[Position, Interval]:
    """Return, by text length, how often the model predicts the next word near the end of the text with no question."""
    tokenizer = experiment.tokenizer
    trials = []
    one_for_each_text = {(item.name, item.groups["length"], item.groups["padding"]): item for item in items}
    for item in one_for_each_text.values():
        prompt = tokenizer.prompt("\n".join(document.text for document in item.cases["middle"].documents))
        for word in list(regex.finditer(f" ?{UNIT}", prompt.text))[-WORDS_PER_TEXT:]:
            if (span := prompt.span_at(*word.span())).start:
                trials.append((item, prompt.ids[: span.start], prompt.ids[span.start : span.stop]))
    options = {"max_tokens": [len(word) for _, _, word in trials], "sampling": Sampling.greedy(), "end_ids": ()}
    prompts = [ids for _, ids, _ in trials]
    hits = experiment.sweep.generate(
        "Next word", experiment.model, prompts, lambda i, reply: reply.tokens == trials[i][2], **options
    )
    by_length: dict[Position, list[tuple[float, str]]] = {}
    for (item, _, _), hit in zip(trials, hits, strict=True):
        by_length.setdefault(item.groups["length"], []).append((100.0 * hit, item.name))
    return {
        length: bootstrap([x for x, _ in own], [name for _, name in own], seed=seed)
        for length, own in by_length.items()
    }
