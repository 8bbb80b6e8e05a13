"""Attention in one pass over the keys, with top-k.

The lanes of a tile are the queries that read one KV head: each row's heads of that group, row after row. So a key is
read once for its whole group and for every sequence that shares it. With few tiles, threads split the keys instead.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from minillm_kernels.contract import Attended, Layout, unscaled_cap
from minillm_kernels.cpu import simd, softmax
from minillm_kernels.cpu.compiler import (
    FORMATS,
    address,
    kernel,
    operand_format,
    routine,
    signed,
    thread_count,
    workspace,
)
from minillm_kernels.cpu.key_blocks import KEY_BLOCK, NO_WINDOW, Problem, Tile, place_of, read_keys
from minillm_kernels.cpu.primitives import LANES, Pointer
from minillm_kernels.cpu.softmax import State
from minillm_kernels.cpu.tile import (
    TILE_LANES,
    ceil_div,
    copy,
    transpose,
    whole_vectors,
)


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
    dtype = q.dtype
    n_rows, n_heads, head_size = q.shape
    n_kv_heads, n_slots, _ = keys.shape
    if (n_rows, n_slots) not in layout.plans:
        layout.check(n_rows, n_slots)
        layout.plans[n_rows, n_slots] = Bounds(n_rows, n_slots)
    output = torch.empty(n_rows, n_heads, head_size, dtype=dtype, device="cpu")
    log_sum_exp = torch.empty(n_rows, n_heads, dtype=torch.float32, device="cpu")
    top_index = torch.empty(n_rows, n_heads, top_k, dtype=torch.int32, device="cpu") if top_k else None
    top_weight = torch.empty(n_rows, n_heads, top_k, dtype=torch.float32, device="cpu") if top_k else None
    operands, n_steps = operand_format(dtype, head_size)
    _attend(FORMATS[dtype], operands)(
        address(q, dtype, n_rows, n_heads // n_kv_heads * n_kv_heads, head_size),
        address(keys, dtype, n_kv_heads, n_slots, head_size),
        address(values, dtype, n_kv_heads, n_slots, head_size),
        output.data_ptr(),
        log_sum_exp.data_ptr(),
        0 if top_index is None else top_index.data_ptr(),
        0 if top_weight is None else top_weight.data_ptr(),
        layout.segments,
        layout.own_keys,
        (n_kv_heads, n_heads // n_kv_heads, head_size, n_steps, n_slots, min(window or NO_WINDOW, NO_WINDOW), top_k),
        scale,
        unscaled_cap(cap, scale) or 0.0,
        thread_count(),
    )
    return Attended(output, log_sum_exp, top_index, top_weight)


class Bounds(NamedTuple):
    """The sizes that a layout was checked against. The CPU needs no other plan, since it reads a layout as it is."""

    n_rows: int
    n_slots: int

    def rewrite(self, layout: Layout) -> None:
        layout.check(*self)


@kernel
def _attend(stored: str, operands: str) -> Callable[..., None]:
    def attend(
        q: int,
        keys: int,
        values: int,
        output: int,
        log_sum_exp: int,
        top_index: int,
        top_weight: int,
        segments: Any,
        own_keys: Any,
        sizes: tuple[int, int, int, int, int, int, int],
        scale: float,
        cap: float,
        n_threads: int,
    ) -> None:
        n_kv_heads, group, head_size, n_steps, n_slots, window, top_k = sizes
        n_rows = len(own_keys)
        n_segments = len(segments)
        table = signed(segments.ctypes.data)
        own = signed(own_keys.ctypes.data)
        n_tiles = n_kv_heads * ceil_div(n_rows * group, TILE_LANES)
        n_splits = _split_count(n_tiles, min(own_keys[-1], window), n_threads)
        tile_size = (1 + KEY_BLOCK) * TILE_LANES + whole_vectors(head_size) * (2 * TILE_LANES + KEY_BLOCK)
        n_states = n_tiles * n_splits if n_splits > 1 else n_threads
        memory, counters, start = workspace(
            1 + n_tiles, n_threads * tile_size + n_states * softmax.state_size(top_k, head_size)
        )
        for thread in prange(n_threads):
            problem = Problem(
                simd.pointer(q, operands),
                simd.pointer(keys, operands),
                simd.pointer(values, stored),
                simd.pointer(output, stored),
                simd.pointer(log_sum_exp, "float32"),
                simd.pointer(top_index, "int32"),
                simd.pointer(top_weight, "float32"),
                simd.pointer(table, "int32"),
                simd.pointer(own, "int32"),
                n_segments,
                n_rows,
                scale,
                cap,
                n_kv_heads,
                group,
                head_size,
                n_steps,
                n_slots,
                window,
                top_k,
            )
            floats = simd.pointer(start, "float32")
            me = signed(thread)
            own_memory = floats + me * tile_size
            states = floats + n_threads * tile_size
            _work(problem, simd.pointer(counters, "int64"), own_memory, states, me, n_tiles, n_splits)
        simd.keep_alive(memory)

    return attend


@routine
def _split_count(n_tiles: int, n_keys: int, n_threads: int) -> int:
    """Return how many parts to split each tile's keys into, so that every thread has work."""
    if n_tiles >= 4 * n_threads:
        return 1
    return max(1, min(n_threads // math.gcd(n_tiles, n_threads), n_keys // KEY_BLOCK))


@routine
def _work(p: Problem, counters: Pointer, own: Pointer, states: Pointer, me: int, n_tiles: int, n_splits: int) -> None:
    """Run one thread: take tasks, each a split of one tile's keys, until none is left."""
    per_head = n_tiles // p.n_kv_heads
    state_size = softmax.state_size(p.top_k, p.head_size)
    queries = own + (1 + KEY_BLOCK) * TILE_LANES
    query_rows = queries + whole_vectors(p.head_size) * TILE_LANES
    spare = query_rows + whole_vectors(p.head_size) * TILE_LANES
    while True:
        task = simd.fetch_and_increment(counters)
        if task >= n_tiles * n_splits:
            return
        number, split = divmod(task, n_splits)
        # Later rows see more keys. Taking them first leaves the short tasks for evening out the threads.
        first_lane = (per_head - 1 - number % per_head) * TILE_LANES
        n_lanes = min(p.n_rows * p.group - first_lane, TILE_LANES)
        tile = Tile(number // per_head, first_lane, n_lanes, query_rows, queries, own, own + TILE_LANES, spare)
        first_state = states + (number * n_splits if n_splits > 1 else me) * state_size
        read_keys(
            p, tile, softmax.state_at(first_state + split * state_size, p.top_k, p.head_size, p.scale), split, n_splits
        )
        if simd.fetch_and_increment(counters + 1 + number) == n_splits - 1:  # the last split to end merges them all
            state = softmax.state_at(first_state, p.top_k, p.head_size, p.scale)
            for lane in range(0, n_lanes, LANES):
                for other in range(1, n_splits):
                    softmax.absorb(
                        state, softmax.state_at(first_state + other * state_size, p.top_k, p.head_size, p.scale), lane
                    )
                softmax.normalise(state, lane)
            _write(p, tile, state)


@routine
def _write(p: Problem, tile: Tile, state: State) -> None:
    """Copy a finished tile's output, log-sum-exp and top keys into the results."""
    line = whole_vectors(p.head_size)
    transpose(state.output, TILE_LANES, line, whole_vectors(tile.n_lanes), tile.spare, line)
    for lane in range(tile.n_lanes):
        place = place_of(p, tile, lane)
        copy(tile.spare + lane * line, p.output + place * p.head_size, p.head_size)
        total = simd.read(state.total + lane)
        simd.write(p.log_sum_exp + place, simd.read(state.highest + lane) * p.scale + np.log(total))
        for rank in range(p.top_k):
            at = rank * TILE_LANES + lane
            simd.write(p.top_index + place * p.top_k + rank, simd.read(state.top_keys + at))
            simd.write(p.top_weight + place * p.top_k + rank, simd.read(state.top_scores + at))
