# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The attention kernels: a running softmax over blocks of keys that also keeps each query's best keys.

A lane is one query head of one row. A tile is LANES neighbouring lanes of one KV head, and plan.py says which keys it
reads. Scores stay unscaled until their maximum has been subtracted, so large ones lose no precision and ties stay ties.
"""

import triton
import triton.language as tl

NO_SCORE = tl.constexpr(float("-inf"))
NO_KEY = tl.constexpr(2**31 - 1)
LOG2_E = tl.constexpr(1.4426950408889634)


# Triton would otherwise compile again whenever one of these is 1 or a multiple of 16.
@triton.jit(
    do_not_specialize=["window", "n_rows", "group", "n_slots", "top_k"],
    do_not_specialize_on_alignment=["shares", "spans"],
)
def attend_tile(
    q, keys, values, own_keys, shares, spans,
    output, log_sum_exp, top_index, top_weight,
    split_output, split_sums, split_index, split_score,
    scale, cap, window, n_rows, group, n_slots, top_k,
    D: tl.constexpr, PADDED_D: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, KEPT: tl.constexpr,
    PART: tl.constexpr,
):  # fmt: skip
    """One program for each [tile, split, KV head]. With several splits, it leaves the results to `merge_splits`."""
    split, n_splits = tl.program_id(1), tl.num_programs(1)
    share = shares + (tl.program_id(0) * n_splits + split) * 5
    row, query = _lanes(tl.load(share + 4), group, LANES)
    real = row < n_rows
    dim, column = tl.arange(0, PADDED_D)[None, :], tl.arange(0, BLOCK)
    queries = tl.load(q + query[:, None] * D + dim, real[:, None] & (dim < D), 0.0)
    own_key = tl.load(own_keys + row, real, -1)

    highest = tl.full([LANES], NO_SCORE, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, PADDED_D], tl.float32)
    kept_score = tl.full([LANES, max(KEPT, 1)], NO_SCORE, tl.float32)
    kept_key = tl.full(kept_score.shape, -1, tl.int32)
    kept_rank = tl.zeros(kept_score.shape, tl.int32) + tl.arange(0, max(KEPT, 1))[None, :]
    to_beat, best_key = highest, tl.full([LANES], -1, tl.int32)

    first_span, end_span, first_block, end_block = _load_four(share)
    for span_number in range(first_span, end_span):
        span = spans + span_number * 8
        first_slot, first_key, length, blocks_before = _load_four(span)
        first_row, end_row, first_clear, end_clear = _load_four(span + 4)
        last_seen = tl.where((first_row <= row) & (row < end_row), tl.minimum(own_key - first_key, length - 1), -1)
        last_unseen = tl.maximum(own_key - first_key, -1) - window
        begin = tl.maximum(first_block - blocks_before, 0) * BLOCK
        end = tl.minimum(end_block - blocks_before, tl.cdiv(length, BLOCK)) * BLOCK
        # Advanced apart from `start`, or LLVM widens every key index to 64 bits along with it.
        block = (tl.program_id(2).to(tl.int64) * n_slots + first_slot + begin) * D
        for start in range(begin, end, BLOCK):
            within = column[:, None] * D + dim
            present = (column[:, None] < length - start) & (dim < D)  # Other slots may hold NaN.
            # The mask goes before the product: with a branch between the two products, Triton lays them out badly.
            mask = tl.full([LANES, BLOCK], 0, tl.float32)
            if (start < first_clear) | (start + BLOCK > end_clear):
                after_window = column[None, :] > last_unseen[:, None] - start
                mask = tl.where(after_window & (column[None, :] <= last_seen[:, None] - start), 0.0, NO_SCORE)
            if PART:
                block_keys = keys + block + column * D
                scores = scores_in_parts(q + query * D, real, block_keys, column < length - start, mask, D, PART)
            else:
                scores = tl.dot(queries, tl.load(keys + block + within, present, 0.0).T, mask, input_precision="ieee")
            if cap is not None:
                scores = tl.where(scores == NO_SCORE, NO_SCORE, soft_cap(scores, cap))
            best = tl.max(scores, 1)

            if KEPT == 1:  # Some lane of a large tile nearly always improves, so a test would cost more than it saves.
                best_key = tl.where(best > highest, first_key + start + _first_column(scores, best), best_key)
            elif KEPT > 1:  # noqa: SIM102
                if _any(best > to_beat):  # Triton prefetches no loop that directly holds another, so this `if` matters.
                    kept_score, kept_key, kept_rank, to_beat = _keep_best(
                        scores, best, first_key + start, kept_score, kept_key, kept_rank, to_beat
                    )

            new_highest = tl.maximum(highest, best)
            weights = _relative(scores, new_highest[:, None], scale)
            shrink = _relative(highest, new_highest, scale)
            highest = new_highest
            total = tl.fma(total, shrink, tl.sum(weights, 1))  # Spelled out, so that every KEPT rounds alike.
            block_values = tl.load(values + block + within, present, 0.0)
            mixed *= shrink[:, None]
            mixed = tl.dot(weights.to(block_values.dtype), block_values, mixed, input_precision="ieee")
            block += BLOCK * D

    # Worked out again, from a load that the compiler may not reuse, so as to hold no registers during the loop.
    row, query = _lanes(tl.load(share + 4, volatile=True), group, LANES)
    real = row < n_rows
    if KEPT == 1:
        kept_score, kept_key = highest[:, None], best_key[:, None]
    wanted = real[:, None] & (kept_rank < top_k)
    if n_splits == 1:
        divisor = _divisor(total)
        tl.store(output + query[:, None] * D + dim, mixed / divisor[:, None], real[:, None] & (dim < D))
        tl.store(log_sum_exp + query, tl.fma(highest, scale, tl.log(divisor)), real)
        if KEPT:
            place = query[:, None] * top_k + kept_rank
            tl.store(top_index + place, kept_key, wanted)
            tl.store(top_weight + place, _relative(kept_score, highest[:, None], scale) / divisor[:, None], wanted)
    else:
        part = query * n_splits + split
        tl.store(split_output + part[:, None] * D + dim, mixed, real[:, None] & (dim < D))
        tl.store(split_sums + part * 2, highest, real)
        tl.store(split_sums + part * 2 + 1, total, real)
        if KEPT:
            place = part[:, None] * top_k + kept_rank
            tl.store(split_index + place, kept_key, wanted)
            tl.store(split_score + place, kept_score, wanted)


@triton.jit(do_not_specialize=["n_queries", "n_splits", "top_k"])
def merge_splits(
    output, log_sum_exp, top_index, top_weight,
    split_output, split_sums, split_index, split_score,
    scale, n_queries, n_splits, top_k,
    D: tl.constexpr, PADDED_D: tl.constexpr, QUERIES: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Combine the splits of QUERIES places in [row, head]. The same machine code serves every top_k."""
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)
    real = query < n_queries
    split, dim = tl.arange(0, SPLITS)[None, :], tl.arange(0, PADDED_D)[None, :]
    part, used = query[:, None] * n_splits + split, real[:, None] & (split < n_splits)
    mixed = tl.load(split_output + part[:, :, None] * D + dim[None], used[:, :, None] & (dim[None] < D), 0.0)
    highests = tl.load(split_sums + part * 2, used, NO_SCORE)
    highest = tl.max(highests, 1)
    shrink = _relative(highests, highest[:, None], scale)
    total = tl.sum(tl.load(split_sums + part * 2 + 1, used, 0.0) * shrink, 1)
    divisor = _divisor(total)
    mixed = tl.sum(mixed * shrink[:, :, None], 1) / divisor[:, None]
    tl.store(output + query[:, None] * D + dim, mixed, real[:, None] & (dim < D))
    tl.store(log_sum_exp + query, tl.fma(highest, scale, tl.log(divisor)), real)

    # Each split's list is sorted, so the next best key is at the front of one of them.
    front = part * top_k
    for rank in range(top_k):
        scores, candidates = tl.load(split_score + front, used, NO_SCORE), tl.load(split_index + front, used, -1)
        best = tl.max(scores, 1)
        key = tl.min(tl.where(scores == best[:, None], candidates, NO_KEY), 1)
        front += (candidates == key[:, None]).to(tl.int64)
        tl.store(top_index + query * top_k + rank, key, real)
        tl.store(top_weight + query * top_k + rank, _relative(best, highest, scale) / divisor, real)


@triton.jit
def scores_in_parts(queries, has_query, keys, has_key, scores, D: tl.constexpr, PART: tl.constexpr):
    """Add queries times keys to `scores`, given a pointer to each. Registers hold only PART dimensions at a time."""
    for first in range(0, D, PART):
        dim = first + tl.arange(0, PART)[None, :]
        of_queries = tl.load(queries[:, None] + dim, has_query[:, None] & (dim < D), 0.0)
        of_keys = tl.load(keys[:, None] + dim, has_key[:, None] & (dim < D), 0.0)
        scores = tl.dot(of_queries, of_keys.T, scores, input_precision="ieee")
    return scores


@triton.jit
def soft_cap(x, cap):
    """cap · tanh(x / cap). NVIDIA's tanh instruction keeps only 11 bits, and Triton has no portable one."""
    y = tl.clamp(x * (1 / cap), -20.0, 20.0, tl.PropagateNan.ALL)
    square = y * y
    # Near 0 the exponential's form loses its digits to the subtraction, and a short Taylor series is exact in float32.
    series = square * (square * (square * (square * (62 / 2835) - 17 / 315) + 2 / 15) - 1 / 3) + 1
    return cap * tl.where(square > 0.09, 1 - 2 / (tl.exp2(y * (2 * LOG2_E)) + 1), y * series)


@triton.jit
def _lanes(first_lane, group, LANES: tl.constexpr):
    """Each lane's row, and its place in [row, head]."""
    lane = first_lane + tl.arange(0, LANES)
    row = lane // group
    return row, (row.to(tl.int64) * tl.num_programs(2) + tl.program_id(2)) * group + lane % group


@triton.jit
def _keep_best(scores, best, first_key, kept_score, kept_key, kept_rank, to_beat):
    """Move a block's best scores into the kept lists, one for each lane at a time, until none is good enough.

    Entries never change places: a newcomer overwrites the last in rank, and those that it beats drop a rank. Keys
    arrive in order, so a tie loses.
    """
    searching = tl.full([], 1, tl.int1)
    while searching:
        column = _first_column(scores, best)
        rank = tl.sum((kept_score >= best[:, None]).to(tl.int32), 1)[:, None]
        enters = (best > to_beat)[:, None]
        replaced = enters & (kept_rank == kept_rank.shape[1] - 1)
        kept_score = tl.where(replaced, best[:, None], kept_score)
        kept_key = tl.where(replaced, (first_key + column)[:, None], kept_key)
        kept_rank = tl.where(replaced, rank, kept_rank + (enters & (kept_rank >= rank)).to(tl.int32))
        to_beat = tl.min(kept_score, 1)
        scores = tl.where(tl.arange(0, scores.shape[1])[None, :] == column[:, None], NO_SCORE, scores)
        best = tl.max(scores, 1)
        searching = _any(best > to_beat)
    return kept_score, kept_key, kept_rank, to_beat


@triton.jit
def _first_column(scores, best):
    return tl.min(tl.where(scores == best[:, None], tl.arange(0, scores.shape[1])[None, :], scores.shape[1]), 1)


@triton.jit
def _any(flags):
    return tl.max(flags.to(tl.int32), 0) > 0


@triton.jit
def _relative(scores, highest, scale):
    """exp((scores - highest) * scale), and 0 where no key has been seen."""
    return tl.exp2((scores - tl.where(highest == NO_SCORE, 0.0, highest)) * (scale * LOG2_E))


@triton.jit
def _divisor(total):
    return tl.where(total == 0, 1.0, total)


@triton.jit
def _load_four(table):
    return tl.load(table), tl.load(table + 1), tl.load(table + 2), tl.load(table + 3)
