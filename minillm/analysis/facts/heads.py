"""The heads that look from a prompt's last token to its subject."""

import torch
from torch import Tensor

from minillm.analysis.facts.cloze import Cloze
from minillm.decoding import Record
from minillm.model import Head

TOP_K = 4
N_HEADS = 10


def subject_weights(record: Record, cloze: Cloze) -> Tensor:
    """Return [layer, head]: the attention from the prompt's last token to the subject, within each head's top keys.

    The record needs `attention=True` and `top_k=TOP_K`. The prompt's first token does not count, since most heads use
    it as an attention sink, whatever it says.
    """
    by_layer = []
    for layer in range(record.call.model.config.n_layers):
        attention = record.attention(layer, len(cloze.prompt) - 1)
        assert attention.top_index is not None
        assert attention.top_weight is not None
        keys = attention.top_index[0]
        is_subject = (keys >= max(cloze.subject.start, 1)) & (keys < cloze.subject.stop)
        by_layer.append(torch.sum(attention.top_weight[0] * is_subject, -1).cpu())
    return torch.stack(by_layer)


def strongest(weights: Tensor) -> list[Head]:
    """Return up to N_HEADS heads with the largest weights in a table [layer, head], best first."""
    heads = [(layer, head) for layer, head in weights.nonzero().tolist()]
    return sorted(heads, key=lambda head: -float(weights[head]))[:N_HEADS]
