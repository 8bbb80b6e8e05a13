"""What each Triton kernel does with the arguments of its launch, in plain torch on the CPU.

Like the kernels, attention reads only the plan's tables, so a stale or wrong plan gives a wrong result here too.
"""

from functools import partial

import numpy as np
import torch
import triton

from minillm_kernels import reference
from tests.stand_in import machine
from tests.stand_in.tensors import CardTensor, on_host, run_on_card

COMPILER_OPTIONS = {"num_warps", "num_stages", "maxnreg", "enable_fp_fusion"}


def install():
    triton.JITFunction.__getitem__ = lambda kernel, grid: partial(_launch, kernel.__name__, grid)


def _launch(name, grid, *arguments, **options):
    for x in arguments:
        if isinstance(x, torch.Tensor):
            assert isinstance(x, CardTensor), f"{name} was given a tensor on {x.device}"
            assert x.device.index == machine.current_card, f"{name} was launched on another card than its tensors'"
            assert x.is_contiguous(), f"{name} was given a tensor with gaps"
    machine.launches[name] += 1
    sizes = {key.lower(): value for key, value in options.items() if key not in COMPILER_OPTIONS}
    with torch.inference_mode():
        run_on_card(partial(KERNELS[name], grid, *map(on_host, arguments), **sizes))


def _norm(grid, x, weight, bias, y, eps, offset, n_rows, width, padded, rows):
    assert grid[0] * rows >= n_rows
    y.copy_(reference.norm(x.float(), weight, bias, eps, offset, rounded=False))


def _activate(grid, sums, bias, y, width, activation, gated, columns):
    assert grid[0] == len(y)
    assert grid[1] * columns >= width
    y.copy_(reference.activate(sums if bias is None else sums + bias, activation, gated))


def _rotate_and_store(grid, qkv, cos_sin, slots, q, keys, values, n_slots, *sizes):
    new_keys, new_values = keys.new_empty(2, len(keys), len(qkv), keys.shape[2])
    q.copy_(reference.rotate_and_store(qkv, cos_sin, new_keys, new_values, torch.from_numpy(np.arange(len(qkv)))))
    stored = (slots >= 0) & (slots < n_slots)
    keys[:, slots[stored]], values[:, slots[stored]] = new_keys[:, stored], new_values[:, stored]


def _attend_tile(grid, q, keys, values, own_keys, shares, spans, *rest, lanes, block, kept, **sizes):
    """Write the final results even if there are several splits, so that nothing is left for the merge."""
    output, log_sum_exp, top_index, top_weight, *_, scale, cap, window, n_rows, group, _, top_k = rest
    assert kept >= top_k
    spans, own_keys, kv_head = spans.numpy().reshape(-1, 8), own_keys.numpy(), np.arange(len(keys))[:, None]
    for tile in shares.numpy().reshape(grid[0], grid[1], 5):
        lane = np.arange(tile[0, 4], min(tile[0, 4] + lanes, n_rows * group))
        row, head = lane // group, kv_head * group + lane % group
        slot, key, first_row, end_row = _keys_of(tile, spans, block)
        distance = own_keys[row, None] - key
        visible = (first_row <= row[:, None]) & (row[:, None] < end_row) & (distance >= 0) & (distance < window)

        scores = reference.matmul(q[row, head].float(), keys[:, slot].float().mT)  # [G, lane, key]
        scores = reference.soft_cap(scores, cap)
        scores = scores.masked_fill(torch.from_numpy(~visible), -torch.inf).double() * scale
        weights = scores.softmax(-1).masked_fill(scores == -torch.inf, 0)
        output[row, head] = (weights @ values[:, slot].double()).to(output.dtype)
        log_sum_exp[row, head] = scores.logsumexp(-1).float()
        if top_k:
            padded = partial(torch.nn.functional.pad, pad=(0, top_k))
            best, order = (x[..., :top_k] for x in padded(scores, value=-torch.inf).sort(descending=True, stable=True))
            top_index[row, head] = padded(torch.from_numpy(key))[order].masked_fill(best == -torch.inf, -1).int()
            top_weight[row, head] = padded(weights).gather(-1, order).float()


def _keys_of(tile, spans, block):
    """Return the slot, index, first row and end row of each key that a tile's splits read."""
    parts = [np.zeros((4, 0), np.int64)]
    for first_span, end_span, first_block, end_block, _ in tile:
        for slot, key, length, blocks_before, first_row, end_row, _, _ in spans[first_span:end_span]:
            offset = np.arange(
                max(first_block - blocks_before, 0) * block, min((end_block - blocks_before) * block, length)
            )
            parts.append(np.stack(np.broadcast_arrays(slot + offset, key + offset, first_row, end_row)))
    return np.concatenate(parts, axis=1)


def _rollout_keys(grid, given, q, all_keys, log_sum_exp, result, scale, cap, window, *counts, **sizes):
    result.copy_(reference.rollout_step(given, q, all_keys, log_sum_exp, scale, window, cap and cap * scale))


KERNELS = {
    "_norm": _norm,
    "_activate": _activate,
    "_rotate_and_store": _rotate_and_store,
    "attend_tile": _attend_tile,
    "merge_splits": lambda *arguments, **sizes: None,
    "rollout_keys": _rollout_keys,
}
