"""Vectors times the heads' mean attention, which is rebuilt a block at a time from queries, keys and log-sum-exp.

The lanes of a tile are keys. So each thread owns its columns of the result, and no sum is shared.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from numba import prange
from torch import Tensor

from minillm_kernels.contract import unscaled_cap
from minillm_kernels.cpu import simd
from minillm_kernels.cpu.activations import soft_cap
from minillm_kernels.cpu.compiler import address, kernel, operand_format, routine, signed, thread_count, workspace
from minillm_kernels.cpu.primitives import LANES, Pointer
from minillm_kernels.cpu.tile import (
    TILE_LANES,
    TILE_ROWS,
    TILE_VECTORS,
    copy,
    multiply_tile,
    operand,
    transpose,
    whole_vectors,
)

QUERY_BLOCK = 64
LOG2_E = 1 / math.log(2)


def rollout_step(
    vectors: Tensor,
    q: Tensor,
    keys: Tensor,
    log_sum_exp: Tensor,
    scale: float,
    window: int | None,
    cap: float | None = None,
) -> Tensor:
    dtype = q.dtype
    n_rows, n_heads, head_size = q.shape
    n_kv_heads = len(keys)
    n_vectors = len(vectors)
    result = torch.empty(n_vectors, n_rows, dtype=torch.float32, device="cpu")
    operands, n_steps = operand_format(dtype, head_size)
    _rollout_step(operands)(
        address(vectors, torch.float32, n_vectors, n_rows),
        address(q, dtype, n_rows, n_heads // n_kv_heads * n_kv_heads, head_size),
        address(keys, dtype, n_kv_heads, n_rows, head_size),
        address(log_sum_exp, torch.float32, n_rows, n_heads),
        result.data_ptr(),
        (n_vectors, n_rows, n_heads, n_kv_heads, n_steps, min(window or n_rows, n_rows)),
        scale,
        unscaled_cap(cap, scale) or 0.0,
        thread_count(),
    )
    return result


class Problem(NamedTuple):
    """The tensors and sizes of one call of `rollout_step`."""

    vectors: Pointer
    q: Pointer
    keys: Pointer
    log_sum_exp: Pointer
    result: Pointer
    scale: float
    cap: float  # of the unscaled scores; 0 for none
    n_vectors: int
    n_rows: int
    n_heads: int
    n_kv_heads: int
    n_steps: int  # of a product along the head
    window: int


class Tile(NamedTuple):
    """One thread's scratch memory for TILE_LANES keys."""

    positions: Pointer  # [TILE_LANES], of the keys
    scores: Pointer  # [TILE_ROWS, TILE_LANES]
    weights: Pointer  # [QUERY_BLOCK, TILE_LANES], summed over the heads
    keys: Pointer  # [G, step, TILE_LANES]
    sums: Pointer  # [V, TILE_LANES]
    spare: Pointer  # [TILE_ROWS, H, step]


@kernel
def _rollout_step(operands: str) -> Callable[..., None]:
    def rollout_step(
        vectors: int,
        q: int,
        keys: int,
        log_sum_exp: int,
        result: int,
        sizes: tuple[int, int, int, int, int, int],
        scale: float,
        cap: float,
        n_threads: int,
    ) -> None:
        n_vectors, n_rows, n_heads, n_kv_heads, n_steps, window = sizes
        key_lines = n_kv_heads * whole_vectors(n_steps)
        sum_lines = whole_vectors(n_vectors)
        n_lines = 1 + TILE_ROWS + QUERY_BLOCK + key_lines + sum_lines
        tile_size = n_lines * TILE_LANES + whole_vectors(TILE_ROWS * n_heads * n_steps)
        memory, counter, start = workspace(1, n_threads * tile_size)
        for thread in prange(n_threads):
            problem = Problem(
                simd.pointer(vectors, "float32"),
                simd.pointer(q, operands),
                simd.pointer(keys, operands),
                simd.pointer(log_sum_exp, "float32"),
                simd.pointer(result, "float32"),
                scale,
                cap,
                n_vectors,
                n_rows,
                n_heads,
                n_kv_heads,
                n_steps,
                window,
            )
            own_memory = simd.pointer(start, "float32") + signed(thread) * tile_size
            _work(problem, simd.pointer(counter, "int64"), own_memory, key_lines, sum_lines)
        simd.keep_alive(memory)

    return rollout_step


@routine
def _work(p: Problem, counter: Pointer, own: Pointer, key_lines: int, sum_lines: int) -> None:
    weights = own + (1 + TILE_ROWS) * TILE_LANES
    keys = weights + QUERY_BLOCK * TILE_LANES
    sums = keys + key_lines * TILE_LANES
    tile = Tile(own, own + TILE_LANES, weights, keys, sums, sums + sum_lines * TILE_LANES)
    while True:
        # The most-read keys come first, which evens out threads.
        first_key = simd.fetch_and_increment(counter) * TILE_LANES
        if first_key >= p.n_rows:
            return
        n_keys = min(p.n_rows - first_key, TILE_LANES)
        _load_keys(p, tile, first_key, n_keys)
        end_row = min(first_key + n_keys - 1 + p.window, p.n_rows)
        for first_row in range(first_key, end_row, QUERY_BLOCK):
            n_queries = min(end_row - first_row, QUERY_BLOCK)
            for i in range(0, n_queries, TILE_ROWS):
                _weigh(p, tile, first_row + i, min(n_queries - i, TILE_ROWS), weights + i * TILE_LANES)
            if first_row < first_key + n_keys or first_row + n_queries > first_key + p.window:
                _hide(p, tile, first_row, n_queries)
            for v in range(0, p.n_vectors, TILE_ROWS):
                rows = p.vectors + (v * p.n_rows + first_row)
                target = sums + v * TILE_LANES
                more = first_row > first_key
                multiply_tile(rows, p.n_rows, 1, p.n_vectors - v, weights, TILE_VECTORS, n_queries, target, more, rows)
        for at in range(0, p.n_vectors * TILE_LANES, LANES):
            simd.store(sums + at, simd.load(sums + at) / float(p.n_heads))
        for v in range(p.n_vectors):
            copy(sums + v * TILE_LANES, p.result + (v * p.n_rows + first_key), n_keys)


@routine
def _load_keys(p: Problem, tile: Tile, first_key: int, n_keys: int) -> None:
    for lane in range(TILE_LANES):
        simd.write(tile.positions + lane, float(first_key + lane))
    size = whole_vectors(p.n_steps) * TILE_LANES
    for at in range(0, p.n_kv_heads * size, LANES):  # Leftovers in the spare lanes might be subnormal, and so slow.
        simd.store(tile.keys + at, 0.0)
    for kv_head in range(p.n_kv_heads):
        source = p.keys + (kv_head * p.n_rows + first_key) * p.n_steps
        transpose(source, p.n_steps, n_keys, p.n_steps, tile.keys + kv_head * size, TILE_LANES)


@routine
def _weigh(p: Problem, tile: Tile, first_row: int, n_rows: int, weights: Pointer) -> None:
    """The attention of a few queries on the tile's keys, summed over the heads, with nothing hidden yet."""
    width = p.n_heads * p.n_steps
    group = p.n_heads // p.n_kv_heads
    queries = operand(p.q + first_row * width, n_rows * width, tile.spare)
    for at in range(0, n_rows * TILE_LANES, LANES):
        simd.store(weights + at, 0.0)
    for head in range(p.n_heads):
        rows = queries + head * p.n_steps
        keys = tile.keys + head // group * whole_vectors(p.n_steps) * TILE_LANES
        ahead = simd.as_operand(p.q, p.q + ((first_row + TILE_ROWS) * width + head * TILE_ROWS * p.n_steps))
        multiply_tile(rows, width, 1, n_rows, keys, TILE_VECTORS, p.n_steps, tile.scores, False, ahead)
        for at in range(0, n_rows * TILE_LANES if p.cap else 0, LANES):
            simd.store(tile.scores + at, soft_cap(simd.load(tile.scores + at), p.cap))
        for row in range(n_rows):
            total = simd.read(p.log_sum_exp + ((first_row + row) * p.n_heads + head))
            for lane in range(0, TILE_LANES, LANES):
                at = row * TILE_LANES + lane
                weight = simd.exp2((simd.load(tile.scores + at) * p.scale - total) * LOG2_E)
                simd.store(weights + at, simd.load(weights + at) + weight)


@routine
def _hide(p: Problem, tile: Tile, first_row: int, n_queries: int) -> None:
    """Set the weights of hidden keys to 0. Multiplying by a mask would not do, since they may have overflowed."""
    for i in range(n_queries):
        own = float(first_row + i)
        for lane in range(0, TILE_LANES, LANES):
            key = simd.load(tile.positions + lane)
            place = tile.weights + (i * TILE_LANES + lane)
            simd.store(place, simd.where(key > own, 0.0, simd.where(key > own - p.window, simd.load(place), 0.0)))
