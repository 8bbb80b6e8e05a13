"""Every op in plain torch. These define the results, and serve gradients and devices that have no kernel.

They keep the kernels' contract: sums are float32, and attention's memory is linear in the number of keys.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from minillm_kernels.blocks import Block, blocks_of
from minillm_kernels.contract import Activation, Attended, Layout, Segment, unscaled_cap
from minillm_kernels.products import matmul

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
}


def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0, rounded: bool = True
) -> Tensor:
    gain = weight.float() + offset
    y = F.rms_norm(x, gain.shape, gain, eps) if bias is None else F.layer_norm(x, gain.shape, gain, bias.float(), eps)
    return y.to(weight.dtype) if rounded else y


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = matmul(x, weight.T)
    return y if bias is None else y.add_(bias)


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
    return activate(linear(x, weight, bias), activation, gated).to(x.dtype)


def activate(y: Tensor, activation: Activation, gated: bool) -> Tensor:
    """Apply an MLP's activation. If `gated`, return activation(first half of the columns) * second half."""
    if not gated:
        return ACTIVATIONS[activation](y)
    gate, up = y.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squeeze values smoothly into the range from -cap to cap. With no cap, return them as they are."""
    return x if cap is None else (x / cap).tanh() * cap


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    n_kv_heads = len(keys)
    half = cos_sin.shape[-1]
    qk, v = qkv[:, :-n_kv_heads], qkv[:, -n_kv_heads:]
    cos, sin = cos_sin[:, :1], cos_sin[:, 1:]
    low, high, still = qk[..., :half], qk[..., half : 2 * half], qk[..., 2 * half :]
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin, still], dim=-1).to(keys.dtype)
    if qk.dtype == torch.float16:
        qk = qk.masked_fill(qk.isinf(), torch.nan)
    keys[:, slots] = qk[:, -n_kv_heads:].transpose(0, 1)
    values[:, slots] = v.to(values.dtype).transpose(0, 1)
    return qk[:, :-n_kv_heads].contiguous()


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
    n_rows, n_heads, _ = q.shape
    # Rows that see no key are in no block, and keep these values.
    output = torch.zeros_like(q, memory_format=torch.contiguous_format)
    log_sum_exp = q.new_full((n_rows, n_heads), -torch.inf, dtype=torch.float32)
    top_index = q.new_full((n_rows, n_heads, top_k), -1, dtype=torch.int32)
    top_weight = q.new_zeros((n_rows, n_heads, top_k), dtype=torch.float32)

    for block in blocks_of(layout, window, n_heads, q.device):
        scores = _scores(q[block.rows], keys[:, block.slots], block, unscaled_cap(cap, scale))
        weights, total, log_total = _softmax(scores, scale)
        mixed = matmul(weights.flatten(1, 2), values[:, block.slots].float()).unflatten(1, weights.shape[1:3])
        output[block.rows] = _by_row(mixed / total)
        log_sum_exp[block.rows] = _by_row(log_total)[..., 0]
        if top_k:
            best, columns = _strongest(scores.detach(), top_k)
            top_index[block.rows] = _by_row(block.key_index[columns].masked_fill(best == -torch.inf, -1))
            top_weight[block.rows] = _by_row(weights.gather(-1, columns).masked_fill(best == -torch.inf, 0) / total)
    return Attended(output, log_sum_exp, top_index if top_k else None, top_weight if top_k else None)


def attention_rows(
    q: Tensor,
    keys: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    heads: list[int],
    cap: float | None = None,
) -> Tensor:
    """Return [T, len(heads), longest sequence]: whole rows of probabilities, 0 at the keys that a row cannot see."""
    result = q.new_zeros(len(q), len(heads), int(layout.own_keys.max()) + 1, dtype=torch.float32)
    kv_heads = [head // (q.shape[1] // len(keys)) for head in heads]
    for block in blocks_of(layout, window, q.shape[1], q.device):
        scores = _scores(q[block.rows, heads], keys[:, block.slots][kv_heads], block, unscaled_cap(cap, scale))
        weights, total, _ = _softmax(scores, scale)
        result[block.rows].index_add_(2, block.key_index, _by_row(weights / total))
    return result


def rollout_step(
    vectors: Tensor,
    q: Tensor,
    keys: Tensor,
    log_sum_exp: Tensor,
    scale: float,
    window: int | None,
    cap: float | None = None,
) -> Tensor:
    result = torch.zeros_like(vectors)
    whole = Layout.of([Segment(0, len(q), 0, 0, len(q))], np.arange(len(q)))
    for block in blocks_of(whole, window, q.shape[1], q.device):
        scores = _by_row(_scores(q[block.rows], keys[:, block.slots], block, unscaled_cap(cap, scale)))
        weights = (scores * scale - log_sum_exp[block.rows, :, None]).exp().mean(1)
        result[:, block.slots] += matmul(vectors[:, block.rows], weights)
    return result


def _scores(q: Tensor, keys: Tensor, block: Block, cap: float | None) -> Tensor:
    """Multiply q [T, H, D] by keys [G, S, D]. Return [G, T, H / G, S], unscaled, with -inf where a key is hidden."""
    grouped = q.unflatten(1, (len(keys), -1)).transpose(0, 1)
    scores: Tensor = matmul(grouped.flatten(1, 2), keys.mT).unflatten(1, grouped.shape[1:3])
    return soft_cap(scores, cap).masked_fill_(block.hidden[:, None], -torch.inf)


def _by_row(grouped: Tensor) -> Tensor:
    """Turn [G, T, H / G, n] into [T, H, n]."""
    return grouped.transpose(0, 1).flatten(1, 2)


def _softmax(scores: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the softmax's numerators, their divisor and the log-sum-exp. A row that sees no key gets 0, 1 and -inf."""
    highest = scores.detach().amax(-1, keepdim=True)
    weights = (scores - highest.nan_to_num(neginf=0)).mul_(scale).exp_()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    return weights, total, highest * scale + total.log()


def _strongest(scores: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Return the `top_k` highest scores and their columns. This overwrites `scores`.

    `max` takes the first of equal values. `topk` makes no promise about ties, and a sort is far slower.
    """
    found = []
    for _ in range(top_k):
        found.append(scores.max(-1, keepdim=True))
        scores.scatter_(-1, found[-1].indices, -torch.inf)
    return torch.cat([each.values for each in found], -1), torch.cat([each.indices for each in found], -1)
