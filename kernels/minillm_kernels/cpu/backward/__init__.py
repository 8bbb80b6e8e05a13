"""The CPU's ops for passes that need gradients of activations while the weights are frozen, as an edit does.

The forward pass uses the usual kernels, and the backward pass those of this package. Gradients of weights are left to
the reference.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from minillm_kernels import cpu, reference
from minillm_kernels.contract import Activation, Attended, Layout, needs_gradient
from minillm_kernels.cpu.backward import attend, linears, rowwise


def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float = 0.0, rounded: bool = True
) -> Tensor:
    return (reference.norm if needs_gradient(weight, bias) else _Norm.apply)(x, weight, bias, eps, offset, rounded)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (reference.linear if needs_gradient(weight, bias) else _Linear.apply)(x, weight, bias)


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation, gated: bool) -> Tensor:
    return reference.activate(linear(x, weight, bias), activation, gated).to(x.dtype)


def rotate_and_store(qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    if needs_gradient(keys, values):
        return reference.rotate_and_store(qkv, cos_sin, keys, values, slots)
    q: Tensor = _Rotate.apply(qkv, cos_sin, keys, values, slots)[0]
    return q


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
    if top_k:
        return reference.attention(q, keys, values, layout, scale, window, top_k, cap)
    output, log_sum_exp = _Attention.apply(q, keys, values, layout, scale, window, cap)
    return Attended(output, log_sum_exp, None, None)


class _Norm(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, offset: float, rounded: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = bias is not None, eps, offset
        return cpu.norm(x, weight, bias, eps, offset, rounded)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return rowwise.norm(gradient.contiguous(), *ctx.saved_tensors, *ctx.options), *[None] * 5


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return cpu.linear(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return linears.linear(gradient, *ctx.saved_tensors), None, None


class _Rotate(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos_sin: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> Any:
        ctx.save_for_backward(cos_sin, slots)
        ctx.mark_dirty(keys, values)
        return cpu.rotate_and_store(qkv, cos_sin, keys, values, slots), keys, values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, q: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor | None, ...]:
        cos_sin, slots = ctx.saved_tensors
        qkv = torch.cat([q, *(each.index_select(1, slots).transpose(0, 1) for each in (keys, values))], dim=1).float()
        if half := cos_sin.shape[-1]:
            cos, sin = cos_sin[:, :1], cos_sin[:, 1:]
            low, high = qkv[:, : -len(keys), :half], qkv[:, : -len(keys), half : 2 * half]
            moved = low * sin
            low.mul_(cos).addcmul_(high, sin)
            high.mul_(cos).sub_(moved)
        return qkv, None, None, None, None


class _Attention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        layout: Layout,
        scale: float,
        window: int | None,
        cap: float | None,
    ) -> tuple[Tensor, Tensor]:
        output, log_sum_exp, _, _ = cpu.attention(q, keys, values, layout, scale, window, 0, cap)
        ctx.save_for_backward(q, keys, values, output, log_sum_exp)
        ctx.options = layout, scale, window, cap
        return output, log_sum_exp

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_output: Tensor, of_log_sum_exp: Tensor) -> tuple[Tensor | None, ...]:
        given = of_output.contiguous(), of_log_sum_exp.contiguous()
        return *attend.attention(*given, *ctx.saved_tensors, *ctx.options), *[None] * 4
