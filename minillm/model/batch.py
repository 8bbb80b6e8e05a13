"""The data of one forward pass: tokens from any number of sequences, laid end to end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import minillm_kernels as kernels
from minillm.model.cache import SPARE_SLOTS, Cache
from minillm.model.documents import Documents
from minillm.model.layout import QueryGroup, isolating_segments, shared_segments
from minillm.model.pool import Pool
from minillm.model.rope import Rope
from minillm.model.watch import Watch, WatchResult

SHARED = -1  # in place of a prompt's number, for tokens that several prompts may share


@dataclass(kw_only=True)
class Feed:
    """Tokens that go into one sequence. A long feed is cut into several, for several passes."""

    cache: Cache
    ids: list[int]
    start: int  # the index of the first one in its sequence
    length: int  # of the whole sequence so far, which chooses the RoPE table
    decode_from: int  # the index of the prompt's last token, where hooks of scope "decode" begin
    output_from: int  # the index of the first token that is an output: one whose logits or attention are wanted
    prompt_index: int = SHARED  # which of the call's prompts this is, for hooks
    documents: Documents | None = None
    watch: Watch | None = None
    watched: list[WatchResult] = field(default_factory=list)  # Each pass adds what the watch saw.

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    @property
    def n_outputs(self) -> int:
        return max(self.end - max(self.start, self.output_from), 0)


class Inputs(NamedTuple):
    """What the layers read of each of a pass's T tokens."""

    ids: Tensor  # [T]
    positions: Tensor  # [T]
    slots: Tensor  # [T], where each token's key and value go
    cos_sins: tuple[Tensor, ...]  # [T, 2, rotary size / 2], of the angles of each of the config's `ropes`

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.ids, self.positions, self.slots, *self.cos_sins

    def map(self, change: Callable[[Tensor], Tensor]) -> "Inputs":
        ids, positions, slots, *cos_sins = map(change, self.tensors)
        return Inputs(ids, positions, slots, tuple(cos_sins))

    def to(self, device: torch.device) -> "Inputs":
        return self if device == self.ids.device else self.map(lambda x: x.to(device))


@dataclass(frozen=True)
class Batch:
    """The feeds of one pass, with all their T tokens along one axis."""

    feeds: Sequence[Feed]
    rows: list[range]  # each feed's, among the T
    pool: Pool
    inputs: dict[torch.device, Inputs]  # the same on each device that holds a layer
    layout: kernels.Layout  # which slots each row attends to

    def __len__(self) -> int:
        return self.rows[-1].stop


def batch_of(feeds: Sequence[Feed]) -> Batch:
    """Give the feeds' tokens their slots, and lay them out. Their caches must share one pool."""
    for feed in feeds:
        feed.cache.reserve(feed.end, spare=SPARE_SLOTS if feed.start else 0)
    ends = accumulate(len(feed.ids) for feed in feeds)
    rows = [range(end - len(feed.ids), end) for feed, end in zip(feeds, ends, strict=True)]

    ids = _int64([token for feed in feeds for token in feed.ids])
    positions = _int64([position for feed in feeds for position in _positions(feed)])
    slots = torch.from_numpy(np.concatenate([feed.cache.slots[feed.start : feed.end] for feed in feeds]))
    pool = feeds[0].cache.pool
    on_cpu = Inputs(ids, positions, slots, tuple(_cos_sin(rope, feeds, positions) for rope in pool.config.ropes))
    inputs = {device: on_cpu.to(device) for device in set(pool.devices)}
    return Batch(feeds, rows, pool, inputs, _layout(feeds))


def _int64(numbers: list[int]) -> Tensor:
    return torch.from_numpy(np.array(numbers, dtype=np.int64))  # This is several times faster than torch.tensor.


def _positions(feed: Feed) -> Sequence[int]:
    return feed.documents.positions(feed.start, feed.end) if feed.documents else range(feed.start, feed.end)


def _cos_sin(rope: Rope | None, feeds: Sequence[Feed], positions: Tensor) -> Tensor:
    if rope is None:
        return positions.new_empty(len(positions), 2, 0, dtype=torch.float32)
    tables = [rope.table_for(feed.length) for feed in feeds]
    cos_sin = rope.cos_sin(positions, tables[0], shift=feeds[0].cache.n_evicted)  # A SinkCache shares no pass.
    for table in set(tables) - {tables[0]}:
        rows = torch.from_numpy(np.repeat(tables, [len(feed.ids) for feed in feeds]) == table)
        cos_sin[rows] = rope.cos_sin(positions[rows], table)
    return cos_sin


def _layout(feeds: Sequence[Feed]) -> kernels.Layout:
    groups = [QueryGroup(len(feed.ids), 0, feed.cache.slots[: feed.end]) for feed in feeds]
    edges = [feed.documents.edges if feed.documents and feed.documents.isolates else [] for feed in feeds]
    segments = isolating_segments(zip(groups, edges, strict=True)) if any(edges) else shared_segments(groups)
    return kernels.Layout.of(segments, np.concatenate([np.arange(feed.start, feed.end) for feed in feeds]))
