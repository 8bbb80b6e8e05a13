"""Reading attention without building the matrix. A Watch asks, a Recorder collects, and Seen is the answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, product
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import minillm_kernels as kernels
from minillm.errors import MinillmError
from minillm.model.config import Config
from minillm.model.layout import Reader, shared_segments

Head = tuple[int, int]  # (layer, query head)


@dataclass(frozen=True)
class Watch:
    top_k: int = 0  # each head's strongest keys
    spans: Mapping[str, range] = field(default_factory=dict)  # each head's total weight on these tokens
    rows: Sequence[Head] | Literal["all"] = ()  # whole rows, for these heads

    def __post_init__(self) -> None:
        if not 0 <= self.top_k <= kernels.MAX_TOP_K:
            raise MinillmError(f"top_k must be from 0 to {kernels.MAX_TOP_K}, not {self.top_k}; rows= gives every key")
        for name, span in self.spans.items():
            if not isinstance(span, range) or not span or span.start < 0 or span.step != 1:
                raise MinillmError(f"span {name!r} must be a range of one or more neighbouring tokens, not {span!r}")
        if isinstance(self.rows, str) and self.rows != "all":
            raise MinillmError(f'rows must be "all" or a list of (layer, head), not {self.rows!r}')

    def heads(self, config: Config) -> list[Head]:
        if self.rows == "all":
            return list(product(range(config.n_layers), range(config.n_heads)))
        return [(int(layer), int(head)) for layer, head in self.rows]

    def check(self, config: Config, n_keys: int) -> None:
        config.check_heads(self.heads(config))
        for name, span in self.spans.items():
            if span.stop > n_keys:
                raise MinillmError(f"span {name!r} ends at token {span.stop}, and there are only {n_keys}")


@dataclass
class Seen:
    """Attention with a row for each step, or for each prompt token. All tensors are on the CPU."""

    top_index: Tensor  # [row, layer, head, k] best first; ties take the lowest index; -1 where keys run out
    top_weight: Tensor  # [row, layer, head, k]
    mass: dict[str, Tensor]  # span name: [row, layer, head]
    rows: dict[Head, Tensor]  # [row, key], 0 at the keys that a row cannot see

    def map(self, change: Callable[[Tensor], Tensor]) -> "Seen":
        mass = {name: change(x) for name, x in self.mass.items()}
        rows = {head: change(x) for head, x in self.rows.items()}
        return Seen(change(self.top_index), change(self.top_weight), mass, rows)

    def step(self, row: int, n_keys: int) -> "Seen":
        one = self.map(lambda x: x[row])
        return replace(one, rows={head: weights[:n_keys] for head, weights in one.rows.items()})

    @staticmethod
    def join(parts: Sequence["Seen"], n_keys: int) -> "Seen":
        def fitted(rows: Tensor) -> Tensor:
            return F.pad(rows, (0, n_keys - rows.shape[1]))

        return Seen(
            torch.cat([part.top_index for part in parts]),
            torch.cat([part.top_weight for part in parts]),
            {name: torch.cat([part.mass[name] for part in parts]) for name in parts[0].mass},
            {head: torch.cat([fitted(part.rows[head]) for part in parts]) for head in parts[0].rows},
        )


class Recorder:
    """Serves the watches of one pass's sequences together."""

    def __init__(
        self, config: Config, layout: kernels.Layout, readers: list[Reader], watches: list[Watch | None]
    ) -> None:
        self.config, self.layout, self.readers, self.watches = config, layout, readers, watches
        active = [watch for watch in watches if watch]
        self.top_k = max((watch.top_k for watch in active), default=0)
        self.n_spans = max((len(watch.spans) for watch in active), default=0)
        self.row_heads: dict[int, list[int]] = {}
        for layer, head in sorted({head for watch in active for head in watch.heads(config)}):
            self.row_heads.setdefault(layer, []).append(head)
        self.span_layout = self._span_layout() if self.n_spans else None
        self.top_index: list[Tensor] = []
        self.top_weight: list[Tensor] = []
        self.log_mass: list[Tensor] = []
        self.rows: dict[Head, Tensor] = {}

    def record(self, layer: int, q: Tensor, keys: Tensor, values: Tensor, attended: kernels.Attended) -> None:
        if attended.top_index is not None and attended.top_weight is not None:
            self.top_index.append(attended.top_index)
            self.top_weight.append(attended.top_weight)
        if not self.span_layout and layer not in self.row_heads:
            return
        scale, window = self.config.score_scales[layer], self.config.windows[layer]
        q = q[: len(self.layout.own_keys)]  # a pass may be padded
        if self.span_layout:
            # A span's mass is the softmax denominator over its keys alone, as a share of the whole one.
            within = kernels.attention(q.repeat(self.n_spans, 1, 1), keys, values, self.span_layout, scale, window)
            log_mass = within.log_sum_exp.unflatten(0, (self.n_spans, -1)) - attended.log_sum_exp[: len(q)]
            self.log_mass.append(log_mass.permute(1, 2, 0))
        if heads := self.row_heads.get(layer):
            rows = kernels.attention_rows(q, keys, self.layout, scale, window, heads).cpu()
            self.rows.update({(layer, head): rows[:, i] for i, head in enumerate(heads)})

    def results(self) -> list[Seen | None]:
        """What each sequence's watch saw."""
        if not any(self.watches):
            return [None] * len(self.watches)
        nothing = torch.empty(len(self.layout.own_keys), self.config.n_layers, self.config.n_heads, 0)
        top_index = _by_layer(self.top_index).long() if self.top_k else nothing.long()
        top_weight = _by_layer(self.top_weight) if self.top_k else nothing
        mass = _by_layer(self.log_mass).clamp(max=0).exp() if self.n_spans else nothing

        def seen(watch: Watch, rows: slice, n_keys: int) -> Seen:
            return Seen(
                top_index[rows, ..., : watch.top_k],
                top_weight[rows, ..., : watch.top_k],
                {name: mass[rows, ..., i] for i, name in enumerate(watch.spans)},
                {head: self.rows[head][rows, :n_keys] for head in watch.heads(self.config)},
            )

        ends = accumulate(reader.n_rows for reader in self.readers)
        return [
            seen(watch, slice(end - reader.n_rows, end), len(reader.slots)) if watch else None
            for watch, reader, end in zip(self.watches, self.readers, ends, strict=True)
        ]

    def _span_layout(self) -> kernels.Layout:
        """The pass's rows once for each span, each copy reading that span alone."""
        spans = [[*(watch.spans.values() if watch else ()), *[range(0)] * self.n_spans] for watch in self.watches]
        readers = [
            Reader(reader.n_rows, own[i].start, reader.slots[own[i].start : own[i].stop])
            for i in range(self.n_spans)
            for reader, own in zip(self.readers, spans, strict=True)
        ]
        return kernels.Layout.of(shared_segments(readers), np.tile(self.layout.own_keys, self.n_spans))


def _by_layer(parts: list[Tensor]) -> Tensor:
    """Stack each layer's [T, H, n] into [T, layer, H, n]. Layers may be on different devices."""
    if parts[0].device != parts[-1].device:
        parts = [part.cpu() for part in parts]
    return torch.stack(parts, dim=1).cpu()
