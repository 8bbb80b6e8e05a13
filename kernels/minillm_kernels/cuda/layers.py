# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Norm, RoPE and activation, one kernel each.

A model's widths are compile-time constants. Row and slot counts are not, so no prompt length causes a compile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.contract import Activation
from minillm_kernels.cuda.launch import launch
from minillm_kernels.reference import linear

ELEMENTS = 1024  # for one program: 8 to a thread, which is one 16-byte store in half precision
FLOAT16_OVERFLOW = tl.constexpr(65520.0)  # the least number that rounds to infinity


def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0, rounded: bool = True
) -> Tensor:
    y = x.new_empty(x.shape, dtype=weight.dtype if rounded else torch.float32)
    width = len(weight)
    n_rows = x.numel() // width
    padded = triton.next_power_of_2(width)
    rows = max(ELEMENTS // padded, 1)
    warps = min(rows * padded // 256, 16)
    tensors = x.contiguous(), weight.contiguous(), _dense(bias), y
    grid = (triton.cdiv(n_rows, rows),)
    launch(_norm, grid, *tensors, float(eps), float(offset), n_rows, width, padded, rows, num_warps=warps)
    return y


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
    width = len(weight) // (1 + gated)
    y = x.new_empty(len(x), width)
    grid = len(x), triton.cdiv(width, ELEMENTS)
    launch(_activate, grid, linear(x, weight, None), _dense(bias), y, width, activation, gated, ELEMENTS)
    return y


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    n_kv_heads, n_slots, head_size = keys.shape
    n_rows = len(qkv)
    n_heads = qkv.shape[1] - 2 * n_kv_heads
    q = keys.new_empty(n_rows, n_heads, head_size)
    padded = triton.next_power_of_2(head_size)
    heads = max(ELEMENTS // padded, 1)
    launch(
        _rotate_and_store,
        (n_rows, triton.cdiv(qkv.shape[1], heads)),
        *(qkv.contiguous(), cos_sin.contiguous(), slots.contiguous(), q, keys, values, n_slots),
        *(n_heads, n_kv_heads, head_size, cos_sin.shape[-1], padded, heads),
    )
    return q


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


@triton.jit(do_not_specialize=["n_rows"])
def _norm(x, weight, bias, y, eps, offset, n_rows, W: tl.constexpr, PADDED_W: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, PADDED_W)[None, :]
    present = (row < n_rows) & (column < W)
    rows = tl.load(x + row * W + column, present, 0.0).to(tl.float32)
    if bias is not None:
        rows = tl.where(present, rows - tl.sum(rows, 1)[:, None] / W, 0.0)
    rows *= tl.rsqrt(tl.sum(rows * rows, 1)[:, None] / W + eps)
    rows *= tl.load(weight + column, column < W).to(tl.float32) + offset
    if bias is not None:
        rows += tl.load(bias + column, column < W).to(tl.float32)
    tl.store(y + row * W + column, rows, present)


@triton.jit
def _activate(sums, bias, y, W: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums += row * (2 * W if GATED else W)
    x = _load_biased(sums, bias, column, column < W)
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        tl.static_assert(ACTIVATION == "relu")
        x = tl.where(x < 0, 0.0, x)
    if GATED:
        x *= _load_biased(sums, bias, W + column, column < W)
    tl.store(y + row * W + column, x, column < W)


@triton.jit
def _load_biased(sums, bias, column, present):
    x = tl.load(sums + column, present, 0.0)
    if bias is not None:
        x += tl.load(bias + column, present, 0.0).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["n_slots"], do_not_specialize_on_alignment=["cos_sin", "slots"])
def _rotate_and_store(
    qkv, cos_sin, slots, q, keys, values, n_slots,
    H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr, PADDED_D: tl.constexpr, HEADS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    dim = tl.arange(0, PADDED_D)[None, :]
    present = (head < H + 2 * G) & (dim < D)
    source = qkv + (row * (H + 2 * G) + head) * D
    x = tl.load(source + dim, present, 0.0).to(tl.float32)
    if HALF:
        turned, low = dim < 2 * HALF, dim < HALF
        angle = cos_sin + row * 2 * HALF + dim % HALF
        partner = tl.load(source + (dim + HALF) % (2 * HALF), present & turned, 0.0).to(tl.float32)
        rotated = x * tl.load(angle) + tl.where(low, -partner, partner) * tl.load(angle + HALF)
        x = tl.where(turned & (head < H + G), rotated, x)
    if q.dtype.element_ty == tl.float16:
        x = tl.where(tl.abs(x) < FLOAT16_OVERFLOW, x, float("nan"))

    slot = tl.load(slots + row).broadcast_to(HEADS, 1)
    cached = present & (slot >= 0) & (slot < n_slots)
    place = ((head - H).to(tl.int64) * n_slots + slot) * D + dim
    tl.store(q + (row * H + head) * D + dim, x, present & (head < H))
    tl.store(keys + place, x, cached & (head >= H) & (head < H + G))
    tl.store(values + (place - n_slots.to(tl.int64) * G * D), x, cached & (head >= H + G))
