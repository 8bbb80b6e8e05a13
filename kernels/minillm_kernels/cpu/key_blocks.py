"""How one tile of queries reads its keys and values, segment by segment."""

import math
from typing import NamedTuple

from minillm_kernels.cpu import gemv, simd, softmax
from minillm_kernels.cpu.activations import soft_cap
from minillm_kernels.cpu.compiler import (
    routine,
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
)

KEY_BLOCK = 64
FEW_LANES = 3 * gemv.FEW  # up to here, a segment is read with its keys along the lanes
LONG_BLOCK = KEY_BLOCK * TILE_LANES // FEW_LANES - LANES  # the keys whose scores then fit the tile
NO_WINDOW = 1 << 30


class Problem(NamedTuple):
    """The tensors and sizes of one call of `attention`."""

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
    cap: float  # of the unscaled scores; 0 for none
    n_kv_heads: int
    group: int  # query heads to a KV head
    head_size: int
    n_steps: int  # of a product along the head
    n_slots: int
    window: int
    top_k: int


class Tile(NamedTuple):
    """Up to TILE_LANES queries of one KV head, and the scratch memory of the thread that works on them."""

    kv_head: int
    first_lane: int
    n_lanes: int
    query_rows: Pointer  # [lane, step]
    queries: Pointer  # [step, TILE_LANES]
    own_keys: Pointer  # [TILE_LANES]; -1 in the lanes that do not read the present segment
    scores: Pointer  # [KEY_BLOCK, TILE_LANES]
    spare: Pointer  # [KEY_BLOCK, D]


class Stretch(NamedTuple):
    """The part of a segment that some lanes of a tile read."""

    first_lane: int
    end_lane: int
    first_key: int
    end_key: int
    slot_offset: int  # from a key's index to its row among the slots of all KV heads


@routine
def place_of(p: Problem, tile: Tile, lane: int) -> int:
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
def read_keys(p: Problem, tile: Tile, state: State, split: int, n_splits: int) -> None:
    """Attend from a tile's queries to one of `n_splits` equal parts of their keys, and leave the sums in `state`."""
    for lane in range(tile.n_lanes):
        copy(p.q + place_of(p, tile, lane) * p.n_steps, tile.query_rows + lane * p.n_steps, p.n_steps)
    transpose(tile.query_rows, p.n_steps, tile.n_lanes, p.n_steps, tile.queries, TILE_LANES)
    for lane in range(0, tile.n_lanes, LANES):
        softmax.reset(state, lane)

    lowest, highest = _own_key_range(p, tile, 0, tile.n_lanes)
    oldest = max(lowest - p.window + 1, 0)
    keys_per_split = ceil_div(highest + 1 - oldest, n_splits)
    for index in range(p.n_segments):
        segment = p.segments + 5 * index
        first_row = segment[0]
        end_row = segment[1]
        first_slot = segment[2]
        first_key = segment[3]
        length = segment[4]
        first = max(first_row * p.group - tile.first_lane, 0)
        end = min(end_row * p.group - tile.first_lane, tile.n_lanes)
        if first >= end:
            continue
        lowest, highest = _own_key_range(p, tile, first, end)
        start = max(first_key, lowest - p.window + 1, oldest + split * keys_per_split)
        stop = min(first_key + length, highest + 1, oldest + (split + 1) * keys_per_split)
        stretch = Stretch(first, end, start, stop, tile.kv_head * p.n_slots + first_slot - first_key)
        if end - first <= FEW_LANES and p.head_size % (gemv.WIDE * LANES) == 0:
            _read_for_few(p, tile, state, stretch)
        else:
            _read_for_many(p, tile, state, stretch)


@routine
def _own_key(p: Problem, tile: Tile, lane: int) -> int:
    own_key: int = p.own_keys[(tile.first_lane + lane) // p.group]
    return own_key


@routine
def _read_for_few(p: Problem, tile: Tile, state: State, stretch: Stretch) -> None:
    """Attend to a stretch that few queries read, with its keys along the lanes."""
    first, end, start, stop, slot_offset = stretch
    queries = tile.query_rows + first * p.n_steps
    line = LONG_BLOCK + LANES
    size = p.head_size
    for key in range(start, stop, LONG_BLOCK):
        n_keys = min(stop - key, LONG_BLOCK)
        slot = slot_offset + key
        gemv.dots(p.keys + slot * p.n_steps, n_keys, queries, end - first, p.n_steps, tile.scores, line)
        for lane in range(first, end):
            scores = tile.scores + (lane - first) * line
            if p.cap:
                _cap(scores, n_keys, LANES, p.cap)
            n_seen = _own_key(p, tile, lane) + 1 - key
            for i in range(min(n_seen - p.window, n_keys)):
                simd.write(scores + i, -math.inf)
            for i in range(max(n_seen, 0), n_keys):
                simd.write(scores + i, -math.inf)
            softmax.weigh_one(state, lane, scores, key, n_keys)
        values = p.values + slot * size
        gemv.weighted_sums(
            tile.scores, line, end - first, values, n_keys, size, tile.spare, values + gemv.PREFETCH_DISTANCE
        )
        for lane in range(first, end):
            for i in range(size):
                output = state.output + (i * TILE_LANES + lane)
                simd.write(output, simd.read(output) + simd.read(tile.spare + ((lane - first) * size + i)))


@routine
def _read_for_many(p: Problem, tile: Tile, state: State, stretch: Stretch) -> None:
    """Attend to a stretch that many queries read, with the queries along the lanes."""
    first, end, start, stop, slot_offset = stretch
    lowest, highest = _own_key_range(p, tile, first, end)
    lane = first // LANES * LANES
    n_vectors = ceil_div(end, LANES) - first // LANES
    for i in range(lane, lane + n_vectors * LANES):
        simd.write(tile.own_keys + i, float(_own_key(p, tile, i) if first <= i < end else -1))
    has_bystanders = first > lane or end < min(lane + n_vectors * LANES, tile.n_lanes)
    for key in range(start, stop, KEY_BLOCK):
        n_keys = min(stop - key, KEY_BLOCK)
        slot = slot_offset + key
        _score(p, tile, slot, n_keys, lane, n_vectors)
        for at in range(lane, lane + n_vectors * LANES, LANES):
            if p.cap:
                _cap(tile.scores + at, n_keys * TILE_LANES, TILE_LANES, p.cap)
            if has_bystanders or key + n_keys - 1 > lowest or key <= highest - p.window:
                _hide(tile.scores + at, simd.load(tile.own_keys + at), key, n_keys, p.window)
            softmax.weigh(state, at, simd.as_operand(p.keys, tile.scores + at), key, n_keys)
        _add_values(p, tile, state, slot, n_keys, lane, n_vectors)


@routine
def _score(p: Problem, tile: Tile, slot: int, n_keys: int, lane: int, n_vectors: int) -> None:
    keys = operand(p.keys + slot * p.n_steps, n_keys * p.n_steps, tile.spare)
    for key in range(0, n_keys, TILE_ROWS):
        rows = keys + key * p.n_steps
        scores = tile.scores + (key * TILE_LANES + lane)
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
def _cap(scores: Pointer, end: int, stride: int, cap: float) -> None:
    """Cap the vectors of scores that lie `stride` apart. This comes before the masks, whose -inf it would undo."""
    for at in range(0, end, stride):
        simd.store(scores + at, soft_cap(simd.load(scores + at), cap))


@routine
def _hide(scores: Pointer, own_keys: Vector, first_key: int, n_keys: int, window: int) -> None:
    """Apply the causal mask and the window: set the score of each key that a lane cannot see to -inf."""
    too_old = own_keys - float(window)
    for i in range(n_keys):
        key = simd.full(float(first_key + i))
        place = scores + i * TILE_LANES
        simd.store(place, simd.where(key > own_keys, -math.inf, simd.where(key > too_old, simd.load(place), -math.inf)))


@routine
def _add_values(p: Problem, tile: Tile, state: State, slot: int, n_keys: int, lane: int, n_vectors: int) -> None:
    size = p.head_size
    source = p.values + slot * p.head_size
    if simd.holds_pairs(p.keys):  # this product runs along the keys, so it needs neighbouring keys in a pair
        values = simd.as_operand(p.keys, tile.spare)
        n_steps = ceil_div(n_keys, 2)
        for step in range(n_steps):
            for i in range(0, size, LANES):
                even = source + (2 * step * size + i)
                odd_count = size - i if 2 * step + 1 < n_keys else 0
                simd.store(values + (step * size + i), simd.load_pairs(even, even + size, size - i, odd_count))
    else:
        values = simd.as_operand(p.keys, operand(source, n_keys * size, tile.spare))
        n_steps = n_keys
    for i in range(0, size, TILE_ROWS):
        output = state.output + (i * TILE_LANES + lane)
        ahead = simd.as_operand(p.keys, p.keys + (slot + n_keys) * p.n_steps) + i * n_steps
        multiply_tile(values + i, 1, size, size - i, tile.scores + lane, n_vectors, n_steps, output, True, ahead)
