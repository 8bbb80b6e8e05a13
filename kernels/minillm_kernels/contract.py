"""The values that pass between a caller and any back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Activation = Literal["silu", "gelu_tanh", "gelu", "relu"]
MAX_TOP_K = 64


class KernelError(RuntimeError):
    """A GPU kernel cannot run on this machine, or gave a wrong result there. The reference then takes over."""


class Segment(NamedTuple):
    """A run of neighbouring cache slots, and the query rows that read it."""

    first_row: int
    end_row: int
    first_slot: int
    first_key: int  # the index, in its sequence, of the token in `first_slot`
    length: int


@dataclass(eq=False)
class Layout:
    """Which cached keys each query row may see. One layout serves every layer of a pass.

    A row sees key j of one of its segments if `own_key - window < j <= own_key`. Segments are sorted by `first_key`,
    and those of one row hold different keys. A prefix that several sequences share is one segment under all their
    rows, so it is read once for all of them.
    """

    segments: NDArray[np.int32]  # [segment, 5], the fields of Segment
    own_keys: NDArray[np.int32]  # [T], each row's index in its sequence
    plans: dict[Any, Any] = field(default_factory=dict)  # what a back end derives in one layer and reuses in the rest

    @classmethod
    def of(cls, segments: list[Segment], own_keys: NDArray[np.integer]) -> "Layout":
        table = np.array(sorted(segments, key=lambda segment: segment.first_key), dtype=np.int32).reshape(-1, 5)
        return cls(table, np.ascontiguousarray(own_keys, dtype=np.int32))

    def check(self, n_rows: int, n_slots: int) -> None:
        """Kernels index raw memory with these numbers, so they call this before they plan."""
        _, end_row, first_slot, _, length = self.segments.T
        outside = (self.segments < 0).any() or (end_row > n_rows).any() or (first_slot + length > n_slots).any()
        if outside or len(self.own_keys) != n_rows:
            raise ValueError(f"the layout does not fit {n_rows} query rows and {n_slots} cache slots")


class FixedLayout(Layout):
    """A layout for a captured step: it changes in place, and so do the plans that were made from it.

    Rows past those of the last update see no key. It serves one cache size: make a new one when the cache grows.
    """

    def __init__(self, n_rows: int, max_segments: int) -> None:
        super().__init__(np.zeros((max_segments, 5), np.int32), np.zeros(n_rows, np.int32))

    def update(self, layout: Layout) -> None:
        """Become `layout`. On a GPU, call this outside the capture, on the stream that will replay it."""
        if len(layout.own_keys) > len(self.own_keys) or len(layout.segments) > len(self.segments):
            raise ValueError(f"the layout does not fit {len(self.own_keys)} rows and {len(self.segments)} segments")
        for fixed, given in (self.segments, layout.segments), (self.own_keys, layout.own_keys):
            fixed[: len(given)] = given
            fixed[len(given) :] = 0
        for plan in self.plans.values():
            plan.rewrite(self)


class Attended(NamedTuple):
    """What `attention` returns. A row that sees no key has output 0 and log-sum-exp -inf."""

    output: Tensor  # [T, H, D], in the queries' dtype
    log_sum_exp: Tensor  # [T, H] float32, of the scaled and capped scores
    top_index: Tensor | None  # [T, H, K] int32, best first; ties take the lowest index; -1 where keys run out
    top_weight: Tensor | None  # [T, H, K] float32 probabilities; 0 where keys run out


class Captured(NamedTuple):
    """A recorded step."""

    result: Tensor
    replay: Callable[[], None]  # does the same work again, into `result`


def unscaled_cap(cap: float | None, scale: float) -> float | None:
    """Return the cap for scores that are yet to be scaled, as every back end keeps them. Capping first is the same."""
    return None if cap is None else cap / scale


def needs_gradient(*tensors: Tensor | None) -> bool:
    """True if autograd has to follow an op on these tensors."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
