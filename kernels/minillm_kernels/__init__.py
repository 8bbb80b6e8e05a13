"""The ops of a transformer: tensors in, tensors out.

Each op has a torch reference, a Numba kernel (cpu/) and a Triton kernel (cuda/), chosen here by device. The
reference serves every device that has no kernels, and a card on which they fail.

Shapes: T token rows, W width, H query heads, G KV heads, D head size, S cache slots, K of top-k, V vectors.
Dtypes: whatever feeds a matrix product is in the weights' dtype. Sums, scores and the residual stream are float32.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

from minillm_kernels import devices, forking, reference  # noqa: F401 (importing `forking` is what protects a worker)
from minillm_kernels.contract import (
    MAX_TOP_K,
    Activation,
    Attended,
    Captured,
    FixedLayout,
    Layout,
    Segment,
    needs_gradient,
)
from minillm_kernels.fallback import TritonOrTorch
from minillm_kernels.products import matmul
from minillm_kernels.reference import activate, attention_rows, soft_cap

__all__ = [
    "MAX_TOP_K",
    "Activation",
    "Attended",
    "Captured",
    "FixedLayout",
    "Layout",
    "Segment",
    "activate",
    "activated_linear",
    "attention",
    "attention_rows",
    "capture",
    "linear",
    "linear_transposed",
    "matmul",
    "norm",
    "rollout_step",
    "rotate_and_store",
    "soft_cap",
]


class _Reference:
    """The reference as a type, which the other back ends' modules match."""

    norm = staticmethod(reference.norm)
    linear = staticmethod(reference.linear)
    activated_linear = staticmethod(reference.activated_linear)
    rotate_and_store = staticmethod(reference.rotate_and_store)
    attention = staticmethod(reference.attention)
    rollout_step = staticmethod(reference.rollout_step)


def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0, rounded: bool = True
) -> Tensor:
    """RMSNorm over the last axis of float32 `x`, or LayerNorm if there is a bias.

    The gain is `offset + weight`, summed in float32. The result has the weight's dtype if `rounded`, or else float32.
    """
    return _back_end(x, weight, bias).norm(x, weight, bias, eps, offset, rounded)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[T, in] times [out, in] transposed, plus the bias: [T, out] in float32."""
    return _back_end(x, weight, bias).linear(x, weight, bias)


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
    """`linear`, then the activation, in the weight's dtype. If gated: activation(first half) * second half."""
    return _back_end(x, weight, bias).activated_linear(x, weight, bias, activation, gated)


def linear_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """Float32 [T, out] times [out, in], which takes a direction back through a linear layer: [T, in] in float32."""
    if x.is_cpu and not needs_gradient(x, weight):
        return cast(Tensor, import_module("minillm_kernels.cpu.backward.linears").linear(x, weight))
    return matmul(x.to(weight.dtype), weight)


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """Apply RoPE, write keys and values to the cache, and return the queries [T, H, D] in the cache's dtype.

    qkv: float32 [T, H + 2G, D]. keys, values: [G, S, D]. slots: int64 [T].
    cos_sin: float32 [T, 2, R / 2], cos then sin, for the first R dimensions of a head. R may be 0.
    A query or key that overflows float16 becomes NaN. As an infinity, it could give scores of -inf and go unnoticed.
    """
    return _back_end(qkv, keys, values).rotate_and_store(qkv, cos_sin, keys, values, slots)


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    top_k: int = 0,
    cap: float | None = None,
) -> Attended:
    """Attend from q [T, H, D] over the cache [G, S, D] without building the matrix. Head h reads KV head h // (H / G).

    With a `cap`, each scaled score s becomes cap · tanh(s / cap) before the softmax.
    `top_k` never changes a bit of the output. Slots outside the layout may hold anything, NaN included.
    """
    return _back_end(q, keys, values).attention(q, keys, values, layout, scale, window, top_k, cap)


def rollout_step(
    vectors: Tensor,
    q: Tensor,
    keys: Tensor,
    log_sum_exp: Tensor,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
) -> Tensor:
    """Float32 vectors [V, T] times one sequence's causal attention [T, T], the mean over heads, without building it.

    q: [T, H, D]. keys: [G, T, D]. log_sum_exp: [T, H], as `attention` gave it. Weights under 2 ** -100 may count as 0.
    """
    back_end = _Reference if needs_gradient(vectors, q, keys, log_sum_exp) else _back_end(q)
    return back_end.rollout_step(vectors, q, keys, log_sum_exp, scale, window, cap)


def capture(compute: Callable[[], Tensor], device: torch.device) -> Captured | None:
    """Run `compute`, and record its work so that it can be done again on the same memory, without the Python.

    `compute` must be safe to repeat. Return None if this device cannot record it: the caller then runs it plainly.
    """
    kernels = _kernels(device)
    return None if kernels is reference else cast(Captured | None, kernels.capture(compute))


def _back_end(x: Tensor, *others: Tensor | None) -> type[_Reference]:
    if needs_gradient(x, *others):
        return import_module("minillm_kernels.cpu.backward") if x.is_cpu else _Reference  # type: ignore[return-value]
    return _kernels(x.device)  # type: ignore[no-any-return]


@cache
def _kernels(device: torch.device) -> Any:
    # Numba and Triton are slow to import, and a machine needs only one of them.
    if device.type == "cpu":
        return import_module("minillm_kernels.cpu")
    return TritonOrTorch(device) if devices.is_gpu(device) else reference
