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

from minillm_kernels.contract import Attended, Layout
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
from minillm_kernels.cpu.primitives import LANES, Pointer, Vector
from minillm_kernels.cpu.softmax import State
from minillm_kernels.cpu.tile import (
    TILE_LANES,
    TILE_ROWS,
    ceil_div,
    copy,
    multiply_tile,
    operand,
    transpose,
    whole_vectors,
)

KEY_BLOCK = 64
NO_WINDOW = 1 << 30


def attention(
    q: Tensor, keys: Tensor, values: Tensor, layout: Layout, scale: float, window: int | None, top_k: int
) -> Attended:
    dtype, (n_rows, n_heads, head_size), (n_kv_heads, n_slots, _) = q.dtype, q.shape, keys.shape
    if (n_rows, n_slots) not in layout.plans:
        layout.check(n_rows, n_slots)
        layout.plans[n_rows, n_slots] = Bounds(n_rows, n_slots)
    output = torch.empty(n_rows, n_heads, head_size, dtype=dtype)
    log_sum_exp = torch.empty(n_rows, n_heads, dtype=torch.float32)
    top_index = torch.empty(n_rows, n_heads, top_k, dtype=torch.int32) if top_k else None
    top_weight = torch.empty(n_rows, n_heads, top_k, dtype=torch.float32) if top_k else None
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
        thread_count(),
    )
    return Attended(output, log_sum_exp, top_index, top_weight)


class Bounds(NamedTuple):
    """This back end's only plan: the kernel reads a layout as it is, once it has been checked."""

    n_rows: int
    n_slots: int

    def rewrite(self, layout: Layout) -> None:
        layout.check(*self)


class Problem(NamedTuple):
    q: Pointer
    keys: Pointer
    values: Pointer
    output: Pointer
    log_sum_exp: Pointer
    top_index: Pointer
    top_weight: Pointer
    segments: Pointer
    own_keys: Pointer
    n_segments: int
    n_rows: int
    scale: float
    n_kv_heads: int
    group: int  # query heads to a KV head
    head_size: int
    n_steps: int  # of a product along the head
    n_slots: int
    window: int
    top_k: int


class Tile(NamedTuple):
    kv_head: int
    first_lane: int
    n_lanes: int
    queries: Pointer  # [step, TILE_LANES]
    own_keys: Pointer  # [TILE_LANES]; -1 in the lanes that do not read the present segment
    scores: Pointer  # [KEY_BLOCK, TILE_LANES]
    spare: Pointer  # [KEY_BLOCK, D]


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
        n_threads: int,
    ) -> None:
        n_kv_heads, group, head_size, n_steps, n_slots, window, top_k = sizes
        n_rows, n_segments = len(own_keys), len(segments)
        table, own = signed(segments.ctypes.data), signed(own_keys.ctypes.data)
        n_tiles = n_kv_heads * ceil_div(n_rows * group, TILE_LANES)
        n_splits = _split_count(n_tiles, min(own_keys[-1], window), n_threads)
        tile_size = (1 + KEY_BLOCK) * TILE_LANES + whole_vectors(head_size) * (TILE_LANES + KEY_BLOCK)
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
                n_kv_heads,
                group,
                head_size,
                n_steps,
                n_slots,
                window,
                top_k,
            )
            floats, me = simd.pointer(start, "float32"), signed(thread)
            own_memory, states = floats + me * tile_size, floats + n_threads * tile_size
            _work(problem, simd.pointer(counters, "int64"), own_memory, states, me, n_tiles, n_splits)
        simd.keep_alive(memory)

    return attend


@routine
def _split_count(n_tiles: int, n_keys: int, n_threads: int) -> int:
    if n_tiles >= 4 * n_threads:
        return 1
    return max(1, min(n_threads // math.gcd(n_tiles, n_threads), n_keys // KEY_BLOCK))


@routine
def _work(p: Problem, counters: Pointer, own: Pointer, states: Pointer, me: int, n_tiles: int, n_splits: int) -> None:
    per_head, state_size = n_tiles // p.n_kv_heads, softmax.state_size(p.top_k, p.head_size)
    queries = own + (1 + KEY_BLOCK) * TILE_LANES
    spare = queries + whole_vectors(p.head_size) * TILE_LANES
    while True:
        task = simd.take_number(counters)
        if task >= n_tiles * n_splits:
            return
        number, split = divmod(task, n_splits)
        # Later rows see more keys. Taking them first leaves the short tasks for evening out the threads.
        first_lane = (per_head - 1 - number % per_head) * TILE_LANES
        n_lanes = min(p.n_rows * p.group - first_lane, TILE_LANES)
        tile = Tile(number // per_head, first_lane, n_lanes, queries, own, own + TILE_LANES, spare)
        first_state = states + (number * n_splits if n_splits > 1 else me) * state_size
        _read_keys(
            p, tile, softmax.state_at(first_state + split * state_size, p.top_k, p.head_size, p.scale), split, n_splits
        )
        if simd.take_number(counters + 1 + number) == n_splits - 1:  # the last split to end merges them all
            state = softmax.state_at(first_state, p.top_k, p.head_size, p.scale)
            for lane in range(0, n_lanes, LANES):
                for other in range(1, n_splits):
                    softmax.absorb(
                        state, softmax.state_at(first_state + other * state_size, p.top_k, p.head_size, p.scale), lane
                    )
                softmax.normalise(state, lane)
            _write(p, tile, state)


@routine
def _place(p: Problem, tile: Tile, lane: int) -> int:
    """The index of a lane's query in [T, H]."""
    row, member = divmod(tile.first_lane + lane, p.group)
    return (row * p.n_kv_heads + tile.kv_head) * p.group + member


@routine
def _own_key_range(p: Problem, tile: Tile, first: int, end: int) -> tuple[int, int]:
    lowest, highest = NO_WINDOW, 0
    for row in range((tile.first_lane + first) // p.group, ceil_div(tile.first_lane + end, p.group)):
        lowest, highest = min(lowest, p.own_keys[row]), max(highest, p.own_keys[row])
    return lowest, highest


@routine
def _read_keys(p: Problem, tile: Tile, state: State, split: int, n_splits: int) -> None:
    line = whole_vectors(p.n_steps)
    for lane in range(tile.n_lanes):
        copy(p.q + _place(p, tile, lane) * p.n_steps, tile.spare + lane * line, p.n_steps)
    transpose(tile.spare, line, tile.n_lanes, line, tile.queries, TILE_LANES)
    for lane in range(0, tile.n_lanes, LANES):
        softmax.reset(state, lane)

    lowest, highest = _own_key_range(p, tile, 0, tile.n_lanes)
    oldest = max(lowest - p.window + 1, 0)
    share = ceil_div(highest + 1 - oldest, n_splits)
    for index in range(p.n_segments):
        segment = p.segments + 5 * index
        first_row, end_row, first_slot, first_key, length = segment[0], segment[1], segment[2], segment[3], segment[4]
        first, end = (
            max(first_row * p.group - tile.first_lane, 0),
            min(end_row * p.group - tile.first_lane, tile.n_lanes),
        )
        if first >= end:
            continue
        lowest, highest = _own_key_range(p, tile, first, end)
        start = max(first_key, lowest - p.window + 1, oldest + split * share)
        stop = min(first_key + length, highest + 1, oldest + (split + 1) * share)
        lane, n_vectors = first // LANES * LANES, ceil_div(end, LANES) - first // LANES
        for i in range(lane, lane + n_vectors * LANES):
            simd.write(
                tile.own_keys + i, float(p.own_keys[(tile.first_lane + i) // p.group] if first <= i < end else -1)
            )
        has_bystanders = first > lane or end < min(lane + n_vectors * LANES, tile.n_lanes)
        for key in range(start, stop, KEY_BLOCK):
            n_keys, slot = min(stop - key, KEY_BLOCK), tile.kv_head * p.n_slots + first_slot + key - first_key
            _score(p, tile, slot, n_keys, lane, n_vectors)
            for at in range(lane, lane + n_vectors * LANES, LANES):
                if has_bystanders or key + n_keys - 1 > lowest or key <= highest - p.window:
                    _hide(tile.scores + at, simd.load(tile.own_keys + at), key, n_keys, p.window)
                softmax.weigh(state, at, simd.as_operand(p.keys, tile.scores + at), key, n_keys)
            _add_values(p, tile, state, slot, n_keys, lane, n_vectors)


@routine
def _score(p: Problem, tile: Tile, slot: int, n_keys: int, lane: int, n_vectors: int) -> None:
    keys = operand(p.keys + slot * p.n_steps, n_keys * p.n_steps, tile.spare)
    for key in range(0, n_keys, TILE_ROWS):
        rows, scores = keys + key * p.n_steps, tile.scores + (key * TILE_LANES + lane)
        ahead = p.values + (slot + key) * p.head_size
        multiply_tile(
            rows,
            p.n_steps,
            1,
            n_keys - key,
            tile.queries + lane,
            n_vectors,
            p.n_steps,
            scores,
            False,
            simd.as_operand(p.keys, ahead),
        )


@routine
def _hide(scores: Pointer, own_keys: Vector, first_key: int, n_keys: int, window: int) -> None:
    too_old = own_keys - float(window)
    for i in range(n_keys):
        key, place = simd.full(float(first_key + i)), scores + i * TILE_LANES
        simd.store(place, simd.where(key > own_keys, -math.inf, simd.where(key > too_old, simd.load(place), -math.inf)))


@routine
def _add_values(p: Problem, tile: Tile, state: State, slot: int, n_keys: int, lane: int, n_vectors: int) -> None:
    size, source = p.head_size, p.values + slot * p.head_size
    if simd.holds_pairs(p.keys):  # this product runs along the keys, so it needs neighbouring keys in a pair
        values, n_steps = simd.as_operand(p.keys, tile.spare), ceil_div(n_keys, 2)
        for step in range(n_steps):
            for i in range(0, size, LANES):
                even, odd_count = source + (2 * step * size + i), size - i if 2 * step + 1 < n_keys else 0
                simd.store(values + (step * size + i), simd.load_pairs(even, even + size, size - i, odd_count))
    else:
        values, n_steps = simd.as_operand(p.keys, operand(source, n_keys * size, tile.spare)), n_keys
    for i in range(0, size, TILE_ROWS):
        output = state.output + (i * TILE_LANES + lane)
        ahead = simd.as_operand(p.keys, p.keys + (slot + n_keys) * p.n_steps) + i * n_steps
        multiply_tile(values + i, 1, size, size - i, tile.scores + lane, n_vectors, n_steps, output, True, ahead)


@routine
def _write(p: Problem, tile: Tile, state: State) -> None:
    line = whole_vectors(p.head_size)
    transpose(state.output, TILE_LANES, line, whole_vectors(tile.n_lanes), tile.spare, line)
    for lane in range(tile.n_lanes):
        place = _place(p, tile, lane)
        copy(tile.spare + lane * line, p.output + place * p.head_size, p.head_size)
        total = simd.read(state.total + lane)
        simd.write(p.log_sum_exp + place, simd.read(state.highest + lane) * p.scale + np.log(total))
        for rank in range(p.top_k):
            at = rank * TILE_LANES + lane
            simd.write(p.top_index + place * p.top_k + rank, simd.read(state.top_keys + at))
            simd.write(p.top_weight + place * p.top_k + rank, simd.read(state.top_scores + at))
