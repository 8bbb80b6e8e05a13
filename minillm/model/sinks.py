"""The attention-sink cache (Xiao et al. 2023): the first few tokens and the latest ones, in constant memory.

A token's position is its place in the cache, so every eviction moves the window's positions back. Scores depend only on
the distance between two positions, so the window stays as it is and everything else is rotated forward: new tokens,
and the few sinks.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from minillm.errors import MinillmError, checks_keywords
from minillm.model.arguments import whole_number
from minillm.model.cache import Cache
from minillm.model.config import Config
from minillm.model.transformer import Transformer

USUAL_SINKS = 4


@checks_keywords
class SinkCache(Cache):
    """A cache of constant size, with which a reply can go on past the end of the context.

    n_sinks: how many of the first tokens always stay.
    window: how many of the latest tokens stay. By default, all that fit the context.
    """

    def __init__(self, model: Transformer, n_sinks: int = USUAL_SINKS, window: int | None = None) -> None:
        super().__init__(model.new_pool())
        if model.config.rope is None:
            raise MinillmError("attention sinks need rotary positions, and this model has learned ones")
        largest = _largest(model.config)
        self.n_sinks = whole_number("n_sinks", n_sinks)
        if not 0 <= self.n_sinks < largest - 1:
            raise MinillmError(f"there can be from 0 to {largest - 2:,} sinks, not {n_sinks}")
        widest = largest - self.n_sinks - 1
        self.window = widest if window is None else whole_number("window", window)
        if not 1 <= self.window <= widest:
            raise MinillmError(f"with {n_sinks} sinks the window must be from 1 to {widest:,} tokens, not {window:,}")
        self.capacity = self.n_sinks + self.window + 1  # A new token also sees itself.
        self._evicted: list[int] = []
        self._sink_keys: Tensor | None = None  # [layer, G, sink, D] as first stored, so that rounding never adds up

    def make_room(self, count: int) -> None:
        """Evict the oldest tokens of the window, so that `count` more fit."""
        if (excess := len(self) + count - self.capacity) <= 0:
            return
        if count > self.window + 1:
            raise MinillmError(f"a window of {self.window:,} takes at most {self.window + 1:,} more tokens at a time")
        start, end = self.n_sinks, self.n_sinks + excess
        self._evicted += self.tokens[start:end]
        del self.tokens[start:end]
        self.slots = np.concatenate([self.slots[:start], self.slots[end:], self.slots[start:end]])
        self.n_evicted += excess
        self._rotate_sinks()

    def all_tokens(self) -> list[int]:
        return self.tokens[: self.n_sinks] + self._evicted + self.tokens[self.n_sinks :]

    def rewind(self, n_tokens: int) -> None:
        """Go back that far, or to the very start if that would leave the window more than half empty."""
        if self.n_evicted and n_tokens - self.n_sinks - self.n_evicted < self.window / 2:
            n_tokens = self.n_evicted = 0
            self._evicted = []
            self._sink_keys = None
        super().rewind(n_tokens - self.n_evicted)

    def fork(self, tokens: Sequence[int] | None = None) -> Cache:
        raise MinillmError("a cache with sinks cannot be forked: it rewrites its slots")

    def _rotate_sinks(self) -> None:
        config = self.pool.config
        layers = [self.pool.layer(layer)[0] for layer in range(config.n_layers)]
        slots = torch.from_numpy(self.slots[: self.n_sinks])
        if self._sink_keys is None:
            self._sink_keys = torch.stack([keys[:, slots].float().cpu() for keys in layers])
        origin = torch.zeros(1, dtype=torch.int64, device="cpu")
        turns = {rope: rope.cos_sin(origin, 0, self.n_evicted) / rope.amplitude for rope in config.ropes if rope}
        by_layer = torch.stack([turns[rope] for rope in map(config.rope_in, range(config.n_layers)) if rope])
        cos, sin = by_layer.chunk(2, dim=2)  # each [layer, 1, 1, rotary size / 2]
        half = cos.shape[-1]
        low, high, still = self._sink_keys.tensor_split([half, 2 * half], dim=-1)
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1)
        for keys, own in zip(layers, turned.to(layers[0]), strict=True):
            keys[:, slots] = own.to(keys.device)


def _largest(config: Config) -> int:
    """Return the most keys that a token sees under one RoPE table."""
    limit = min([config.context_limit, *filter(None, config.windows)])
    return min(limit, config.trained_length or limit) if config.rope_table(limit) else limit
