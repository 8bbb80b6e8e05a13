"""The Triton back end. Each op here guards its arguments, has its kernel checked on first use, and launches it.

Triton launches on the current device, whichever device the tensors are on, so each op switches to theirs.
An op raises KernelError if its kernel cannot run or is wrong. `linear` is torch's product, with no kernel.
"""

import torch
from torch import Tensor

from minillm_kernels.contract import MAX_TOP_K, Activation, Attended, Layout, needs_gradient
from minillm_kernels.cuda import first_use, layers, rollout
from minillm_kernels.cuda.attend import attend
from minillm_kernels.cuda.graph import capture
from minillm_kernels.cuda.plan import NO_WINDOW, Plan, Problem
from minillm_kernels.cuda.tiling import Tiling
from minillm_kernels.devices import card_of
from minillm_kernels.reference import linear

__all__ = [
    "activated_linear",
    "attention",
    "capture",
    "linear",
    "norm",
    "rollout_step",
    "rotate_and_store",
]


def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0, rounded: bool = True
) -> Tensor:
    _require(x.shape[-1:] == weight.shape and (bias is None or bias.shape == weight.shape), "widths that agree")
    with _device_of(x, weight, bias):
        first_use.once(first_use.norm, x.device, weight.dtype, len(weight), bias is not None, rounded)
        return layers.norm(x, weight, bias, eps, offset, rounded)


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
    _require(len(weight) % (1 + gated) == 0 and (bias is None or len(bias) == len(weight)), "widths that agree")
    with _device_of(x, weight, bias):
        first_use.once(first_use.activated_linear, x.device, x.dtype, len(weight), bias is not None, activation, gated)
        return layers.activated_linear(x, weight, bias, activation, gated)


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """A row whose slot is outside the cache stores nothing: give -1 to the rows that pad a CUDA graph's batch."""
    n_rows, n_all, head_size = qkv.shape
    half = cos_sin.shape[-1]
    _require_cache(keys, values, head_size)
    _require(keys.is_contiguous() and values.is_contiguous(), "a contiguous cache")
    _require(len(cos_sin) == len(slots) == n_rows and 2 * half <= head_size, "cos_sin and a slot for each row")
    with _device_of(qkv, cos_sin, keys, values, slots):
        first_use.once(first_use.rotate_and_store, qkv.device, keys.dtype, n_all, len(keys), head_size, half)
        return layers.rotate_and_store(qkv, cos_sin, keys, values, slots)


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    top_k: int,
    cap: float | None = None,
) -> Attended:
    n_rows, n_heads, head_size = q.shape
    n_kv_heads, n_slots, _ = keys.shape
    _require_cache(keys, values, head_size)
    _require_groups(q, keys)
    _require(scale > 0 and 0 <= top_k <= MAX_TOP_K, f"a positive scale and top_k from 0 to {MAX_TOP_K}")
    group = n_heads // n_kv_heads
    window = NO_WINDOW if window is None else min(window, NO_WINDOW)
    tiling = Tiling.of(card_of(q.device), n_rows * group, head_size, q.dtype)
    problem = Problem(q.device, tiling, n_rows, n_kv_heads, group, n_slots, window)
    with _device_of(q, keys, values):
        first_use.once(
            first_use.attention, q.device, q.dtype, head_size, cap is not None, tiling, tiling.kept_for(top_k)
        )
        if problem not in layout.plans:
            layout.plans[problem] = Plan(problem, layout)
        return attend(q, keys, values, layout.plans[problem], scale, top_k, cap)


def rollout_step(
    vectors: Tensor,
    q: Tensor,
    keys: Tensor,
    log_sum_exp: Tensor,
    scale: float,
    window: int | None,
    cap: float | None = None,
) -> Tensor:
    n_rows, n_heads, head_size = q.shape
    _require(
        keys.shape[1:] == (n_rows, head_size) and vectors.shape[1:] == (n_rows,), "a key and a column for each row"
    )
    _require_groups(q, keys)
    _require(log_sum_exp.shape == (n_rows, n_heads), "a log-sum-exp for each query")
    _require(vectors.dtype == log_sum_exp.dtype == torch.float32, "vectors and log-sum-exp in float32")
    with _device_of(q, vectors, keys, log_sum_exp):
        first_use.once(first_use.rollout_step, q.device, q.dtype, head_size, cap is not None)
        return rollout.rollout_step(vectors, q, keys, log_sum_exp, scale, window, cap)


def _device_of(x: Tensor, *others: Tensor | None) -> torch.cuda.device_of:
    _require(not needs_gradient(x, *others), "tensors that want no gradient")
    _require(all(other is None or other.device == x.device for other in others), "all tensors on one device")
    return torch.cuda.device_of(x)


def _require_cache(keys: Tensor, values: Tensor, head_size: int) -> None:
    alike = keys.shape == values.shape and keys.dtype == values.dtype
    _require(
        alike and keys.shape[-1] == head_size, "keys and values of one shape and dtype, with the queries' head size"
    )


def _require_groups(q: Tensor, keys: Tensor) -> None:
    _require(q.shape[1] % len(keys) == 0 and q.dtype == keys.dtype, "queries in whole groups and in the cache's dtype")


def _require(condition: bool, what: str) -> None:
    """Kernels index raw memory, so what torch would refuse has to be refused here."""
    if not condition:
        raise ValueError(f"the GPU kernels need {what}")
