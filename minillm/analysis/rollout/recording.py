"""What it takes to rebuild any attention of one sequence: each layer's queries, keys and log-sum-exp."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import minillm_kernels as kernels
from minillm.decoding import Generation, Sampling, generate
from minillm.decoding.passes import chunks
from minillm.decoding.reply import token_list
from minillm.errors import MinillmError
from minillm.model import Batch, Feed, Transformer, Watch
from minillm.model.cache import common_prefix


class Rows(NamedTuple):
    """What one layer's cache does not hold of some tokens."""

    q: Tensor  # [T, H, D]
    log_sum_exp: Tensor  # [T, H]
    top_index: Tensor  # [T, H, K]
    top_weight: Tensor  # [T, H, K]


class Recording:
    """It holds one sequence at a time, and reads again only what the next one does not start with."""

    def __init__(self, model: Transformer, top_k: int = 0) -> None:
        self.model, self.config, self.watch = model, model.config, Watch(top_k)
        self.n_prompt = 0
        self._cache = model.new_cache()
        self._passes: list[list[Rows]] = []  # [pass, layer]

    def __len__(self) -> int:
        return len(self._cache)

    def generate(self, prompt_ids: Iterable[int], **options: Any) -> Generation:
        """Reply by plain argmax, and hold prompt and reply. The prompt is computed once for both."""
        prompt = token_list(prompt_ids)
        self._read(prompt)
        reply = generate(self.model, prompt, sampling=Sampling.greedy(), cache=self._cache.fork(), **options)
        self.read(prompt, reply.tokens)
        return reply

    def read(self, prompt_ids: Iterable[int], reply_ids: Iterable[int]) -> "Recording":
        """Hold a prompt and a given reply. The reply's last token is never fed, so it has no row."""
        prompt, reply = token_list(prompt_ids), token_list(reply_ids)
        self.config.check_tokens(prompt)
        if not reply:
            raise MinillmError("the reply is empty")
        self._read(prompt + reply[:-1])
        self.n_prompt = len(prompt)
        return self

    def rows(self, layer: int) -> Rows:
        return Rows(*map(torch.cat, zip(*(each[layer] for each in self._passes), strict=True)))

    def keys(self, layer: int) -> Tensor:
        """[G, T, D]"""
        keys, _ = self._cache.pool.layer(layer)
        return keys.index_select(1, torch.from_numpy(self._cache.slots[: len(self)]).to(keys.device))

    def attention(self, layer: int) -> Tensor:
        """[step, H, T]: each head's row that produced each token of the reply."""
        q, config = self.rows(layer).q[self.n_prompt - 1 :], self.config
        segment = kernels.Segment(0, len(q), 0, 0, len(self))
        layout = kernels.Layout.of([segment], np.arange(self.n_prompt - 1, len(self)))
        scale, window, heads = config.score_scales[layer], config.windows[layer], list(range(config.n_heads))
        return kernels.attention_rows(q, self.keys(layer), layout, scale, window, heads).cpu()

    @torch.no_grad()
    def _read(self, ids: list[int]) -> None:
        cache = self._cache
        self.config.check_tokens(ids)
        self._keep(common_prefix(cache.tokens, ids) if cache.rope_table == self.config.rope_table(len(ids)) else 0)
        cache.reserve(len(ids))
        rest = Feed(cache, ids[len(cache) :], len(cache), len(ids), len(ids) - 1, 0, self.watch)
        for chunk in chunks(self.model, [rest]):
            self._run(Batch(chunk))

    def _run(self, batch: Batch) -> None:
        layers: list[Rows] = []

        def record(layer: int, q: Tensor, keys: Tensor, values: Tensor, attended: kernels.Attended) -> None:
            index, weight = (q[..., :0] if x is None else x for x in (attended.top_index, attended.top_weight))
            layers.append(Rows(q, attended.log_sum_exp, index, weight))

        batch.record = record
        self.model.run(batch)
        self._passes.append(layers)
        batch.commit()

    def _keep(self, length: int) -> None:
        self._cache.truncate(length)
        kept = []
        for layers in self._passes:
            if length > 0:
                kept.append([Rows(*(x[:length] for x in rows)) for rows in layers])
            length -= len(layers[0].q)
        self._passes = kept
