"""Reading attention without building the matrix. A Watch asks, and Seen is the answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import minillm_kernels as kernels
from minillm.errors import MinillmError
from minillm.model.config import Config
from minillm.model.focus import Focus, Tally

Head = tuple[int, int]  # (layer, query head)


@dataclass(frozen=True)
class Watch:
    top_k: int = 0  # each head's strongest keys
    spans: Mapping[str, range] = field(default_factory=dict)  # each head's total weight on these tokens
    rows: Sequence[Head] | Literal["all"] = ()  # whole rows, for these heads
    contribution: bool = False  # what each head adds to the likeliest token's logit, from all keys and from each span
    focus: Focus | None = None  # the mean weight of some prompt tokens on each of some keys

    def __post_init__(self) -> None:
        if not 0 <= self.top_k <= kernels.MAX_TOP_K:
            raise MinillmError(f"top_k must be from 0 to {kernels.MAX_TOP_K}, not {self.top_k}; rows= gives every key")
        for name, span in {**self.spans, **(self.focus._asdict() if self.focus else {})}.items():
            if not isinstance(span, range) or not span or span.start < 0 or span.step != 1:
                raise MinillmError(f"span {name!r} must be a range of one or more neighbouring tokens, not {span!r}")
        if isinstance(self.rows, str) and self.rows != "all":
            raise MinillmError(f'rows must be "all" or a list of (layer, head), not {self.rows!r}')

    def heads(self, config: Config) -> list[Head]:
        if self.rows == "all":
            return list(product(range(config.n_layers), range(config.n_heads)))
        return [(int(layer), int(head)) for layer, head in self.rows]

    def check(self, config: Config, n_prompt: int, n_keys: int) -> None:
        config.check_heads(self.heads(config))
        if self.focus and max(span.stop for span in self.focus) > n_prompt:
            raise MinillmError(f"a focus must lie within the prompt, which has {n_prompt} tokens")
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
    contribution: dict[str | None, Tensor]  # span name, or None for all keys: [row, layer, head]
    focus: Tensor | None = None  # [layer, head, key]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Seen":
        """Change every tensor that has rows."""
        mass = {name: change(x) for name, x in self.mass.items()}
        rows = {head: change(x) for head, x in self.rows.items()}
        contribution = {name: change(x) for name, x in self.contribution.items()}
        return Seen(change(self.top_index), change(self.top_weight), mass, rows, contribution, self.focus)

    def step(self, row: int, n_keys: int) -> "Seen":
        one = self.map(lambda x: x[row])
        return replace(one, rows={head: weights[:n_keys] for head, weights in one.rows.items()})

    @staticmethod
    def join(parts: Sequence["Seen"], n_keys: int, tally: Tally | None = None) -> "Seen":
        def fitted(rows: Tensor) -> Tensor:
            return F.pad(rows, (0, n_keys - rows.shape[1]))

        return Seen(
            torch.cat([part.top_index for part in parts]),
            torch.cat([part.top_weight for part in parts]),
            {name: torch.cat([part.mass[name] for part in parts]) for name in parts[0].mass},
            {head: torch.cat([fitted(part.rows[head]) for part in parts]) for head in parts[0].rows},
            {name: torch.cat([part.contribution[name] for part in parts]) for name in parts[0].contribution},
            tally.mean if tally else None,
        )
