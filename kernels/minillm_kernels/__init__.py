"""The ops of a transformer: tensors in, tensors out.

Each op has a torch reference, a Numba kernel (cpu/) and a Triton kernel (cuda/), chosen here by device.

Shapes: T token rows, W width, H query heads, G KV heads, D head size, S cache slots, K of top-k, V vectors.
Dtypes: whatever feeds a matrix product is in the weights' dtype. Sums, scores and the residual stream are float32.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import cast

import torch
from torch import Tensor

from minillm_kernels import reference
from minillm_kernels.contract import MAX_TOP_K, Activation, Attended, FixedLayout, Layout, Segment, needs_gradient
from minillm_kernels.reference import attention_rows

__all__ = [
    "MAX_TOP_K",
    "Activation",
    "Attended",
    "FixedLayout",
    "Layout",
    "Segment",
    "activated_linear",
    "attention",
    "attention_rows",
    "capture",
    "linear",
    "norm",
    "rotate_and_store",
    "spread",
]


class _Reference:
    """The reference as a type, which the other back ends' modules match."""

    norm = staticmethod(reference.norm)
    linear = staticmethod(reference.linear)
    activated_linear = staticmethod(reference.activated_linear)
    rotate_and_store = staticmethod(reference.rotate_and_store)
    attention = staticmethod(reference.attention)
    spread = staticmethod(reference.spread)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """RMSNorm over the last axis of float32 `x`, or LayerNorm if there is a bias. The result has the weight's dtype."""
    return _back_end(x, weight, bias).norm(x, weight, bias, eps)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[T, in] times [out, in] transposed, plus the bias: [T, out] in float32."""
    return _back_end(x, weight, bias).linear(x, weight, bias)


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
    """`linear`, then the activation, in the weight's dtype. If gated: activation(first half) * second half."""
    return _back_end(x, weight, bias).activated_linear(x, weight, bias, activation, gated)


def rotate_and_store(qkv: Tensor, turns: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """Apply RoPE, write keys and values to the cache, and return the queries [T, H, D] in the cache's dtype.

    qkv: float32 [T, H + 2G, D]. keys, values: [G, S, D]. slots: int64 [T].
    turns: float32 [T, 2, R / 2], cos then sin, for the first R dimensions of a head. R may be 0.
    """
    return _back_end(qkv, keys, values).rotate_and_store(qkv, turns, keys, values, slots)


def attention(
    q: Tensor, keys: Tensor, values: Tensor, layout: Layout, scale: float, window: int | None = None, top_k: int = 0
) -> Attended:
    """Attend from q [T, H, D] over the cache [G, S, D] without building the matrix. Head h reads KV head h // (H / G).

    `top_k` never changes a bit of the output. Slots outside the layout may hold anything, NaN included.
    """
    return _back_end(q, keys, values).attention(q, keys, values, layout, scale, window, top_k)


def spread(
    vectors: Tensor, q: Tensor, keys: Tensor, log_sum_exp: Tensor, scale: float, window: int | None = None
) -> Tensor:
    """Float32 vectors [V, T] times one sequence's causal attention [T, T], the mean over heads, without building it.

    q: [T, H, D]. keys: [G, T, D]. log_sum_exp: [T, H], as `attention` gave it. Weights under 2 ** -100 may count as 0.
    """
    back_end = _Reference if needs_gradient(vectors, q, keys, log_sum_exp) else _back_end(q)
    return back_end.spread(vectors, q, keys, log_sum_exp, scale, window)


def capture(compute: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, Callable[[], None]]:
    """Run `compute`. Return its result, and a function that does the same work again, on the same memory, without
    the Python. `compute` must be safe to repeat, and must have run before with the same shapes."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        captured: tuple[Tensor, Callable[[], None]] = import_module(f"minillm_kernels.{device.type}").capture(compute)
    return captured


def _back_end(x: Tensor, *others: Tensor | None) -> type[_Reference]:
    if needs_gradient(x, *others):
        return _kernels("cpu.backward") if x.is_cpu else _Reference
    return _kernels("cpu") if x.is_cpu else _kernels("cuda") if x.is_cuda else _Reference


@cache
def _kernels(package: str) -> type[_Reference]:
    # Numba and Triton are slow to import, and a machine needs only one of them.
    return cast(type[_Reference], import_module(f"minillm_kernels.{package}"))
