"""The ops that treat each token on its own: norms and RoPE."""

import math
from collections.abc import Callable

import torch
from numba import prange
from torch import Tensor

from minillm_kernels.cpu import simd
from minillm_kernels.cpu.compiler import FORMATS, address, kernel, routine, signed, thread_count
from minillm_kernels.cpu.primitives import LANES, Pointer

FEW_ROWS = 32  # up to here, waking the other threads costs more than it saves


def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0, rounded: bool = True
) -> Tensor:
    dtype = weight.dtype
    shape = x.shape
    out = torch.empty(shape, dtype=dtype if rounded else torch.float32, device="cpu")
    thread_count()
    _norm(FORMATS[dtype], FORMATS[dtype] if rounded else "float32")(
        address(x, torch.float32, *shape),
        address(weight, dtype, shape[-1]),
        address(bias, dtype, shape[-1]),
        out.data_ptr(),
        x.numel() // shape[-1],
        shape[-1],
        eps,
        offset,
    )
    return out


@kernel
def _norm(stored: str, result: str) -> Callable[..., None]:
    def norm(x: int, weight: int, bias: int, out: int, n_rows: int, width: int, eps: float, offset: float) -> None:
        if n_rows <= FEW_ROWS:
            for row in range(n_rows):
                _norm_row(x, simd.pointer(weight, stored), bias, simd.pointer(out, result), row, width, eps, offset)
        else:
            for row in prange(n_rows):
                target = simd.pointer(out, result)
                _norm_row(x, simd.pointer(weight, stored), bias, target, signed(row), width, eps, offset)

    return norm


@routine
def _norm_row(
    rows: int, weight: Pointer, bias: int, out: Pointer, row: int, width: int, eps: float, offset: float
) -> None:
    x = simd.pointer(rows, "float32") + row * width
    mean = 0.0
    if bias:
        sums = simd.full(0.0)
        for i in range(0, width, LANES):
            sums += simd.load(x + i, width - i)
        mean = simd.total(sums) / width
    squares = simd.full(0.0)
    for i in range(0, width, LANES):
        centred = simd.where(simd.first_lanes(width - i), simd.load(x + i, width - i) - mean, 0.0)
        squares += centred * centred
    factor = 1 / math.sqrt(simd.total(squares) / width + eps)
    for i in range(0, width, LANES):
        y = (simd.load(x + i, width - i) - mean) * factor * (simd.load(weight + i, width - i) + offset)
        if bias:
            y += simd.load(simd.like(weight, bias) + i, width - i)
        simd.store(out + row * width + i, y, width - i)


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    dtype = keys.dtype
    n_kv_heads, n_slots, head_size = keys.shape
    n_rows, _, half = cos_sin.shape
    n_heads = qkv.shape[1] - 2 * n_kv_heads
    q = torch.empty(n_rows, n_heads, head_size, dtype=dtype, device="cpu")
    thread_count()
    _rotate(FORMATS[dtype])(
        address(qkv, torch.float32, n_rows, n_heads + 2 * n_kv_heads, head_size),
        address(cos_sin, torch.float32, n_rows, 2, min(half, head_size // 2)),
        address(keys, dtype, n_kv_heads, n_slots, head_size),
        address(values, dtype, n_kv_heads, n_slots, head_size),
        address(slots, torch.int64, n_rows),
        q.data_ptr(),
        n_rows,
        (n_heads, n_kv_heads, head_size, half, n_slots),
    )
    return q


@kernel
def _rotate(stored: str) -> Callable[..., None]:
    def rotate(
        qkv: int, cos_sin: int, keys: int, values: int, slots: int, q: int, n_rows: int, sizes: tuple[int, ...]
    ) -> None:
        for row in range(n_rows):
            if not 0 <= simd.pointer(slots, "int64")[row] < sizes[-1]:
                raise ValueError("a slot lies outside the cache")
        if n_rows <= FEW_ROWS:
            for row in range(n_rows):
                _rotate_row(qkv, cos_sin, keys, values, slots, simd.pointer(q, stored), row, sizes)
        else:
            for row in prange(n_rows):
                _rotate_row(qkv, cos_sin, keys, values, slots, simd.pointer(q, stored), signed(row), sizes)

    return rotate


@routine
def _rotate_row(
    qkv: int, cos_sin: int, keys: int, values: int, slots: int, q: Pointer, row: int, sizes: tuple[int, ...]
) -> None:
    n_heads, n_kv_heads, head_size, half, n_slots = sizes
    cos = simd.pointer(cos_sin, "float32") + row * 2 * half
    slot = simd.pointer(slots, "int64")[row]
    for head in range(n_heads + 2 * n_kv_heads):
        source = simd.pointer(qkv, "float32") + (row * (n_heads + 2 * n_kv_heads) + head) * head_size
        is_value = head >= n_heads + n_kv_heads
        if head < n_heads:
            target = q + (row * n_heads + head) * head_size
        else:
            target = (
                simd.like(q, values if is_value else keys)
                + ((head - n_heads) % n_kv_heads * n_slots + slot) * head_size
            )
        for i in range(0, 0 if is_value else half, LANES):
            low, high = simd.load(source + i, half - i), simd.load(source + half + i, half - i)
            c, s = simd.load(cos + i, half - i), simd.load(cos + half + i, half - i)
            simd.store(target + i, low * c - high * s, half - i)
            simd.store(target + half + i, high * c + low * s, half - i)
        for i in range(0 if is_value else 2 * half, head_size, LANES):
            simd.store(target + i, simd.load(source + i, head_size - i), head_size - i)
