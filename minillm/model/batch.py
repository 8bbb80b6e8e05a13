"""One forward pass's worth of tokens, from any number of sequences, with its hooks and watches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import minillm_kernels as kernels
from minillm.errors import MinillmError
from minillm.model.cache import SPARE_SLOTS, Cache
from minillm.model.hooks import Hook, Site, Where
from minillm.model.layout import Reader, shared_segments
from minillm.model.watch import Recorder, Watch


@dataclass
class Feed:
    """Tokens that go into a sequence from index `start` on."""

    cache: Cache
    ids: list[int]
    start: int
    length: int  # of the whole sequence so far, which chooses the RoPE table
    decode_from: int  # the index of the prompt's last token, where hooks of scope "decode" begin
    prompt: int = -1  # which of the call's prompts, for hooks; -1 for tokens that prompts may share
    watch: Watch | None = None
    positions: Sequence[int] | None = None  # where they are not the tokens' indices

    @classmethod
    def after(cls, cache: Cache, ids: list[int], prompt: int) -> "Feed":
        """Continue a cache with the rest of a prompt."""
        config, length = cache.pool.config, len(cache) + len(ids)
        config.check_tokens(ids, len(cache))
        if config.rope and config.rope.restarts and config.rope_table(length) != cache.rope_table:
            ids = cache.tokens + ids
            cache.truncate(0)
        return cls(cache, ids, len(cache), length, length - 1, prompt)

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Inputs(NamedTuple):
    ids: Tensor  # [T]
    positions: Tensor  # [T]
    turns: Tensor  # [T, 2, rotary size / 2]
    slots: Tensor  # [T] where each token's key and value go


class Batch:
    def __init__(self, feeds: Sequence[Feed], hooks: Sequence[Hook] = ()) -> None:
        self.feeds, self.pool = feeds, feeds[0].cache.pool
        self.config = config = self.pool.config
        for feed in feeds:
            feed.cache.reserve(feed.end, spare=SPARE_SLOTS if feed.start else 0)
        readers = [Reader(len(feed.ids), 0, feed.cache.slots[: feed.end]) for feed in feeds]
        indices = np.concatenate([np.arange(feed.start, feed.end) for feed in feeds])
        self.layout = kernels.Layout.of(shared_segments(readers), indices)
        self.recorder = Recorder(config, self.layout, readers, [feed.watch for feed in feeds])
        self.record: Callable[..., None] = self.recorder.record

        self.ids = torch.tensor([token for feed in feeds for token in feed.ids])
        self.positions = torch.tensor([p for feed in feeds for p in feed.positions or range(feed.start, feed.end)])
        slots = torch.from_numpy(np.concatenate([feed.cache.slots[feed.start : feed.end] for feed in feeds]))
        inputs = (self.ids, self.positions, self._turns(), slots)
        self.inputs = {device: Inputs(*(x.to(device) for x in inputs)) for device in set(self.pool.devices)}

        self._decoding = [index >= feed.decode_from for feed in feeds for index in range(feed.start, feed.end)]
        self._hooks: dict[tuple[Site, int], list[Hook]] = {}
        for hook in hooks:
            layers = hook.layers_in(config)
            for layer in layers if hook.scope == "all" or any(self._decoding) else ():
                self._hooks.setdefault((hook.site, layer), []).append(hook)

    def attend(self, layer: int, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scale, window = self.config.score_scales[layer], self.config.windows[layer]
        attended = kernels.attention(q, keys, values, self.layout, scale, window, self.recorder.top_k)
        self.record(layer, q, keys, values, attended)
        return attended.output

    def hooked(self, site: Site, layer: int) -> bool:
        return (site, layer) in self._hooks

    @property
    def has_hooks(self) -> bool:
        return bool(self._hooks)

    def hook(self, site: Site, layer: int, x: Tensor) -> Tensor:
        for hook in self._hooks.get((site, layer), ()):
            prompts = torch.tensor([feed.prompt for feed in self.feeds for _ in feed.ids])
            columns = [column.to(x.device) for column in (self.positions, self.ids, prompts)]
            if hook.scope == "all" or all(self._decoding):
                x = _changed(hook, x, Where(layer, *columns))
            else:
                rows = torch.tensor(self._decoding, device=x.device)
                x = x.index_put((rows,), _changed(hook, x[rows], Where(layer, *(column[rows] for column in columns))))
        return x

    def commit(self) -> None:
        """Note in each cache that it now holds these tokens. A pass that is interrupted before this leaves no trace."""
        for feed in self.feeds:
            cache = feed.cache
            if feed.start == 0:
                cache.rope_table = self.config.rope_table(feed.length)
            cache.tokens[feed.start :] = feed.ids
            if cache.n_plain == feed.start and not self._hooks and feed.positions is None:
                cache.n_plain = feed.end

    def _turns(self) -> Tensor:
        if not (rope := self.config.rope):
            return torch.empty(len(self.ids), 2, 0)
        tables = [rope.table_for(feed.length) for feed in self.feeds]
        turns = rope.turns(self.positions, tables[0])
        for table in set(tables) - {tables[0]}:
            rows = torch.from_numpy(np.repeat(tables, [len(feed.ids) for feed in self.feeds]) == table)
            turns[rows] = rope.turns(self.positions[rows], table)
        return turns


def _changed(hook: Hook, x: Tensor, where: Where) -> Tensor:
    changed = hook.change(x, where)
    if changed is None:
        return x
    if changed.shape != x.shape:
        raise MinillmError(f"a hook at {hook.site} was given {list(x.shape)} and returned {list(changed.shape)}")
    return changed.to(x).contiguous()
