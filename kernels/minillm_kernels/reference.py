"""Every op in plain torch. These define the results, and serve gradients and devices that have no kernel."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minillm_kernels.contract import Activation, Attended, Layout, Segment

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}
ROWS_AT_ONCE = 128  # keeps memory linear in the number of keys


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is None:
        return F.rms_norm(x, weight.shape, weight.float(), eps).to(weight.dtype)
    return F.layer_norm(x, weight.shape, weight.float(), bias.float(), eps).to(weight.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias).float()


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
    return activate(linear(x, weight, bias), activation, gated).to(x.dtype)


def activate(y: Tensor, activation: Activation, gated: bool) -> Tensor:
    if not gated:
        return ACTIVATIONS[activation](y)
    gate, up = y.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def rotate_and_store(qkv: Tensor, turns: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    n_kv_heads, half = len(keys), turns.shape[-1]
    qk, v = qkv[:, :-n_kv_heads], qkv[:, -n_kv_heads:]
    cos, sin = turns[:, :1], turns[:, 1:]
    low, high, still = qk[..., :half], qk[..., half : 2 * half], qk[..., 2 * half :]
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1).to(keys.dtype)
    keys[:, slots] = qk[:, -n_kv_heads:].transpose(0, 1)
    values[:, slots] = v.to(values.dtype).transpose(0, 1)
    return qk[:, :-n_kv_heads].contiguous()


def attention(
    q: Tensor, keys: Tensor, values: Tensor, layout: Layout, scale: float, window: int | None, top_k: int
) -> Attended:
    parts = []
    for rows, slots, key_index, visible in _row_blocks(layout, window, q.device):
        scores = _scores(q[rows], keys[:, slots], scale).masked_fill(~visible[:, None], -torch.inf)
        seeing = visible.any(-1)[:, None, None]
        weights = torch.where(seeing, scores, 0).softmax(-1) * seeing
        grouped = weights.unflatten(1, (len(keys), -1))
        output = torch.einsum("tgqs,gsd->tgqd", grouped, values[:, slots].float()).flatten(1, 2)
        parts.append((output.to(q.dtype), scores.logsumexp(-1), *_top(scores, weights, key_index, top_k)))
    output, log_sum_exp, top_index, top_weight = (torch.cat(part) for part in zip(*parts, strict=True))
    return Attended(output, log_sum_exp, top_index if top_k else None, top_weight if top_k else None)


def attention_rows(
    q: Tensor, keys: Tensor, layout: Layout, scale: float, window: int | None, heads: list[int]
) -> Tensor:
    """Return [T, len(heads), longest sequence]: whole rows of probabilities, 0 at the keys that a row cannot see."""
    result = q.new_zeros(len(q), len(heads), int(layout.own_keys.max()) + 1, dtype=torch.float32)
    groups = torch.tensor(heads, device=q.device) // (q.shape[1] // len(keys))
    for rows, slots, key_index, visible in _row_blocks(layout, window, q.device):
        scores = _scores(q[rows, heads], keys[groups[:, None], slots], scale)
        result[rows].index_add_(2, key_index, scores.masked_fill(~visible[:, None], -torch.inf).softmax(-1))
    return result


def spread(vectors: Tensor, q: Tensor, keys: Tensor, log_sum_exp: Tensor, scale: float, window: int | None) -> Tensor:
    result = torch.zeros_like(vectors)
    whole = Layout.of([Segment(0, len(q), 0, 0, len(q))], np.arange(len(q)))
    for rows, slots, _, visible in _row_blocks(whole, window, q.device):
        logs = _scores(q[rows], keys[:, slots], scale) - log_sum_exp[rows, :, None]
        result[:, slots] += vectors[:, rows] @ logs.masked_fill(~visible[:, None], -torch.inf).exp().mean(1)
    return result


def _row_blocks(
    layout: Layout, window: int | None, device: torch.device
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield some rows, the slots that they read, those slots' key indices, and [row, slot]: who sees what."""
    segments = torch.from_numpy(layout.segments).long()
    for start in range(0, len(layout.own_keys), ROWS_AT_ONCE):
        own = torch.from_numpy(layout.own_keys[start : start + ROWS_AT_ONCE]).long()[:, None]
        row = torch.arange(start, start + len(own))[:, None]
        near = segments[(segments[:, 0] < start + len(own)) & (segments[:, 1] > start)]
        lengths = near[:, 4].minimum(own.max() + 1 - near[:, 3]).clamp(min=0)
        first_row, end_row, first_slot, first_key, _ = near.repeat_interleave(lengths, dim=0).T
        offset = torch.arange(len(first_row)) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        key_index = first_key + offset
        visible = (first_row <= row) & (row < end_row) & (key_index <= own)
        if window is not None:
            visible &= key_index > own - window
        yield slice(start, start + len(own)), (first_slot + offset).to(device), key_index.to(device), visible.to(device)


def _scores(q: Tensor, keys: Tensor, scale: float) -> Tensor:
    """[T, H, D] and [G, S, D] give [T, H, S], in float32: half-precision products overflow."""
    grouped = q.float().unflatten(1, (len(keys), -1))
    return torch.einsum("tgqd,gsd->tgqs", grouped, keys.float()).flatten(1, 2) * scale


def _top(scores: Tensor, weights: Tensor, key_index: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    if not top_k:
        return scores[..., :0], scores[..., :0]
    # A stable sort, because topk makes no promise about ties.
    best, order = F.pad(scores, (0, top_k), value=-torch.inf).sort(descending=True, stable=True)
    best, order = best[..., :top_k], order[..., :top_k]
    top_index = F.pad(key_index, (0, top_k))[order].masked_fill(best == -torch.inf, -1)
    return top_index.int(), F.pad(weights, (0, top_k)).gather(-1, order)
