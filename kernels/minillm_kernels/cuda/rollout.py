# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Vectors times the heads' mean attention, which is rebuilt a block at a time from queries, keys and log-sum-exp.

A program owns a block of keys for some of the vectors, so no sum is shared and every run gives the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from minillm_kernels.contract import unscaled_cap
from minillm_kernels.cuda.flash import LOG2_E, scores_in_parts, soft_cap
from minillm_kernels.cuda.launch import launch
from minillm_kernels.cuda.tiling import uses_tensor_cores
from minillm_kernels.devices import card_of

KEYS = 64
VECTORS = 32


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
    n_vectors = len(vectors)
    result = vectors.new_empty(n_vectors, n_rows)
    card = card_of(q.device)
    is_tight = not uses_tensor_cores(card, q.dtype) or head_size > 128 or card.is_amd  # in registers
    n_keys = KEYS // 4 if card.is_radeon or card.is_before_ampere else KEYS // 2 if is_tight else KEYS
    launch(
        rollout_keys,
        (triton.cdiv(n_rows, n_keys), triton.cdiv(n_vectors, VECTORS)),
        *(vectors.contiguous(), q.contiguous(), keys.contiguous(), log_sum_exp.contiguous(), result),
        *(float(scale), unscaled_cap(cap, scale)),
        *(min(window or n_rows, n_rows), n_vectors, n_rows, n_heads, n_heads // len(keys)),
        D=head_size,
        PART=64 if head_size > 128 else max(triton.next_power_of_2(head_size), 16),  # tl.dot needs 16
        KEYS=n_keys,
        QUERIES=16 if is_tight else 32,
        VECTORS=VECTORS,
        num_warps=8,
        num_stages=2,
        maxnreg=255,
    )
    return result


@triton.jit(do_not_specialize=["window", "n_vectors", "n_rows", "n_heads", "group"])
def rollout_keys(
    vectors, q, keys, log_sum_exp, result,
    scale, cap, window, n_vectors, n_rows, n_heads, group,
    D: tl.constexpr, PART: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    first_key = tl.program_id(0) * KEYS
    key = first_key + tl.arange(0, KEYS)
    vector = (tl.program_id(1) * VECTORS + tl.arange(0, VECTORS))[:, None]
    sums = tl.zeros([VECTORS, KEYS], tl.float32)
    for first_row in range(first_key, tl.minimum(first_key + KEYS - 1 + window, n_rows), QUERIES):
        row = first_row + tl.arange(0, QUERIES)
        real = row < n_rows
        weights = tl.zeros([QUERIES, KEYS], tl.float32)
        for head in range(n_heads):
            query = row.to(tl.int64) * n_heads + head
            slot = (head // group) * n_rows.to(tl.int64) + key
            scores = scores_in_parts(
                q + query * D, real, keys + slot * D, key < n_rows, tl.zeros_like(weights), D, PART
            )
            if cap is not None:
                scores = soft_cap(scores, cap)
            logs = tl.fma(scores, scale, -tl.load(log_sum_exp + query, real, 0.0)[:, None])
            weights += tl.exp2(tl.minimum(logs, 1.0, tl.PropagateNan.ALL) * LOG2_E)  # A hidden key's might overflow.
        distance = row[:, None] - key[None, :]
        weights = tl.where((distance >= 0) & (distance < window), weights, 0.0)
        given = tl.load(vectors + vector.to(tl.int64) * n_rows + row[None, :], (vector < n_vectors) & real[None, :], 0)
        sums = tl.dot(given, weights, sums, input_precision="ieee")  # TF32 would keep three digits.
    place = vector.to(tl.int64) * n_rows + key[None, :]
    tl.store(result + place, sums / n_heads, (vector < n_vectors) & (key < n_rows)[None, :])
