"""The gradients of attention, a pair of query and key at a time. That suits the short texts of an edit."""

import math
from collections.abc import Callable
from typing import Any

import torch
from numba import prange
from torch import Tensor

from minillm_kernels.contract import Layout
from minillm_kernels.cpu import simd
from minillm_kernels.cpu.compiler import FORMATS, address, kernel, routine, signed, thread_count
from minillm_kernels.cpu.primitives import LANES, Pointer


def attention(
    of_output: Tensor,
    of_log_sum_exp: Tensor,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    cap: float | None,
) -> list[Tensor]:
    """Return the float32 gradients of q, keys and values. `of_output` and `of_log_sum_exp` are the results' gradients.

    The forward pass has checked the layout already.
    """
    n_rows, n_heads, head_size = q.shape
    n_kv_heads, n_slots, _ = keys.shape
    results = [torch.zeros(each.shape, dtype=torch.float32, device="cpu") for each in (q, keys, values)]
    thread_count()
    _attend_back(FORMATS[q.dtype])(
        tuple(address(each, q.dtype, *q.shape) for each in (q, output, of_output)),
        tuple(address(each, q.dtype, *keys.shape) for each in (keys, values)),
        tuple(address(each, torch.float32, n_rows, n_heads) for each in (log_sum_exp, of_log_sum_exp)),
        tuple(each.data_ptr() for each in results),
        layout.segments,
        layout.own_keys,
        (n_kv_heads, n_heads // n_kv_heads, head_size, n_slots, window or n_slots + int(layout.own_keys.max())),
        scale,
        cap or 0.0,
    )
    return results


@kernel
def _attend_back(stored: str) -> Callable[..., None]:
    def attend_back(
        rows: tuple[int, int, int],
        cache: tuple[int, int],
        sums: tuple[int, int],
        results: tuple[int, int, int],
        segments: Any,
        own_keys: Any,
        sizes: tuple[int, int, int, int, int],
        scale: float,
        cap: float,
    ) -> None:
        for kv_head in prange(sizes[0]):  # each has its own queries and keys, so threads never write to one place
            q = simd.pointer(rows[0], stored)
            _kv_head(signed(kv_head), q, rows, cache, sums, results, segments, own_keys, sizes, scale, cap)

    return attend_back


@routine
def _kv_head(
    kv_head: int,
    queries: Pointer,
    rows: tuple[int, ...],
    cache: tuple[int, ...],
    sums: tuple[int, ...],
    results: tuple[int, ...],
    segments: Any,
    own_keys: Any,
    sizes: tuple[int, ...],
    scale: float,
    cap: float,
) -> None:
    n_kv_heads, group, size, n_slots, window = sizes
    for index in range(len(segments)):
        first_slot = segments[index, 2]
        first_key = segments[index, 3]
        length = segments[index, 4]
        for row in range(segments[index, 0], segments[index, 1]):
            for head in range((row * n_kv_heads + kv_head) * group, (row * n_kv_heads + kv_head + 1) * group):
                q = queries + head * size
                of_output = simd.like(queries, rows[2]) + head * size
                log_sum_exp = simd.read(simd.pointer(sums[0], "float32") + head)
                shared = simd.read(simd.pointer(sums[1], "float32") + head)
                shared -= _dot(of_output, simd.like(queries, rows[1]) + head * size, size)
                for key in range(
                    max(first_key, own_keys[row] - window + 1), min(first_key + length, own_keys[row] + 1)
                ):
                    place = (kv_head * n_slots + first_slot + key - first_key) * size
                    k, v = simd.like(queries, cache[0]) + place, simd.like(queries, cache[1]) + place
                    score, slope = _dot(q, k, size) * scale, scale
                    if cap:
                        tanh = math.tanh(score / cap)
                        score, slope = cap * tanh, scale * (1 - tanh * tanh)
                    weight = math.exp(max(score - log_sum_exp, -60.0))  # subnormal numbers are slow
                    of_score = weight * (_dot(of_output, v, size) + shared) * slope
                    _add(simd.pointer(results[0], "float32") + head * size, k, of_score, size)
                    _add(simd.pointer(results[1], "float32") + place, q, of_score, size)
                    _add(simd.pointer(results[2], "float32") + place, of_output, weight, size)


@routine
def _dot(a: Pointer, b: Pointer, size: int) -> Any:
    running = simd.full(0.0)
    for i in range(0, size, LANES):
        running += simd.load(a + i, size - i) * simd.load(b + i, size - i)
    return simd.total(running)


@routine
def _add(target: Pointer, source: Pointer, factor: float, size: int) -> None:
    for i in range(0, size, LANES):
        simd.store(target + i, simd.load(target + i, size - i) + simd.load(source + i, size - i) * factor, size - i)
