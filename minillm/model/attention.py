"""One layer's attention as a value. This is the only caller of the attention kernels.

The matrix itself is never built. Queries, keys and each row's log-sum-exp determine it, and every question about it is
answered from those. T is the query rows, H the query heads, G the KV heads and D the head size.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import minillm_kernels as kernels
from minillm.model.config import AttentionSpec
from minillm.model.pool import Slots

ROWS_AT_ONCE = 64


class LayerAttention(NamedTuple):
    """All that determines one layer's attention for some query rows."""

    spec: AttentionSpec
    q: Tensor  # [T, H, D]
    keys: Tensor  # [G, slot, D]
    values: Tensor  # [G, slot, D]
    layout: kernels.Layout  # which slots each row sees
    log_sum_exp: Tensor  # [T, H]
    top_index: Tensor | None  # [T, H, k], each row's strongest keys, if they were asked for
    top_weight: Tensor | None  # [T, H, k]

    def first_rows(self, layout: kernels.Layout) -> "LayerAttention":
        """Return the attention of as many rows as `layout` has. A graph pads its batch with more."""
        count = len(layout.own_keys)
        if count == self.q.shape[0]:
            spec, q, keys, values, _, log_sum_exp, top_index, top_weight = self
            return LayerAttention(spec, q, keys, values, layout, log_sum_exp, top_index, top_weight)
        top_index = None if self.top_index is None else self.top_index[:count]
        top_weight = None if self.top_weight is None else self.top_weight[:count]
        q, log_sum_exp = self.q[:count], self.log_sum_exp[:count]
        return LayerAttention(self.spec, q, self.keys, self.values, layout, log_sum_exp, top_index, top_weight)

    def weights(self, heads: list[int]) -> Tensor:
        """Return whole rows of these heads, [T, head, key], with 0 at the keys that a row cannot see."""
        spec = self.spec
        return kernels.attention_rows(self.q, self.keys, self.layout, spec.scale, spec.window, heads, spec.cap)

    def by_part(self, parts: kernels.Layout, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Attend to parts of the keys, each on its own. `parts` has all the `rows` once for each part.

        Return each part's output [part, T, H, D], and the logarithm of the weight that it has in the whole row
        [part, T, H]. The whole output is the sum of the parts' outputs times their weights.
        """
        spec, q = self.spec, self.q[rows]
        copies = q.repeat(len(parts.own_keys) // len(q), 1, 1)
        alone = kernels.attention(copies, self.keys, self.values, parts, spec.scale, spec.window, cap=spec.cap)
        log_weights = alone.log_sum_exp.unflatten(0, (-1, len(q))) - self.log_sum_exp[rows]
        return alone.output.unflatten(0, (-1, len(q))), log_weights

    def sum_weights_on(self, key_slots: Slots, first_key: int, rows: range) -> Tensor:
        """Return [H, key]: the weight on each of some neighbouring keys, summed over some rows of their sequence."""
        device, (_, n_heads, head_size) = self.q.device, self.q.shape
        keys = self.keys.index_select(1, torch.from_numpy(key_slots).to(device))
        key_index = np.arange(first_key, first_key + len(key_slots))
        total = self.log_sum_exp.new_zeros(n_heads, len(key_slots))
        for start in rows[::ROWS_AT_ONCE]:
            some = slice(start, min(start + ROWS_AT_ONCE, rows.stop))
            grouped = self.q[some].transpose(0, 1).reshape(len(keys), -1, head_size)
            scores = kernels.matmul(grouped, keys.mT).view(n_heads, -1, len(key_slots))  # [H, row, key]
            logs = kernels.soft_cap(scores * self.spec.scale, self.spec.cap) - self.log_sum_exp[some].T[..., None]
            distance = self.layout.own_keys[some, None] - key_index
            hidden = (distance < 0) | (distance >= (self.spec.window or np.inf))
            if hidden.any():
                logs.masked_fill_(torch.from_numpy(hidden).to(device), -torch.inf)
            total += logs.exp_().sum(1)
        return total

    def rollout_step(self, vectors: Tensor) -> Tensor:
        """Multiply float32 vectors [V, T] by the heads' mean matrix [T, T]. The rows must be one whole sequence."""
        spec = self.spec
        return kernels.rollout_step(vectors, self.q, self.keys, self.log_sum_exp, spec.scale, spec.window, spec.cap)


def attend(
    spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, layout: kernels.Layout, top_k: int
) -> tuple[Tensor, LayerAttention]:
    """Return softmax(q·keysᵀ)·values for each head, [T, H, D], and the attention that gave it."""
    output, log_sum_exp, top_index, top_weight = kernels.attention(
        q, keys, values, layout, spec.scale, spec.window, top_k, spec.cap
    )
    return output, LayerAttention(spec, q, keys, values, layout, log_sum_exp, top_index, top_weight)
