"""The gradient of a norm's input."""

import math
from collections.abc import Callable

import torch
from numba import prange
from torch import Tensor

from minillm_kernels.cpu import simd
from minillm_kernels.cpu.compiler import FORMATS, address, kernel, routine, signed, thread_count
from minillm_kernels.cpu.primitives import LANES, Pointer


def norm(gradient: Tensor, x: Tensor, weight: Tensor, centred: bool, eps: float, offset: float) -> Tensor:
    """Return the float32 gradient of `x`, given that of the result. `centred` is true for LayerNorm."""
    out = torch.empty(x.shape, dtype=torch.float32, device="cpu")
    width = x.shape[-1]
    thread_count()
    _norm_back(FORMATS[weight.dtype], FORMATS[gradient.dtype])(
        address(gradient, gradient.dtype, *x.shape),
        address(x, torch.float32, *x.shape),
        address(weight, weight.dtype, width),
        out.data_ptr(),
        x.numel() // width,
        width,
        centred,
        eps,
        offset,
    )
    return out


@kernel
def _norm_back(stored: str, of_result: str) -> Callable[..., None]:
    def norm_back(
        gradient: int, x: int, weight: int, out: int, n_rows: int, width: int, centred: bool, eps: float, offset: float
    ) -> None:
        for row in prange(n_rows):
            start = signed(row) * width
            given = simd.pointer(x, "float32") + start
            result = simd.pointer(out, "float32") + start
            incoming = simd.pointer(gradient, of_result) + start
            _norm_row(incoming, given, simd.pointer(weight, stored), result, width, centred, eps, offset)

    return norm_back


@routine
def _norm_row(
    gradient: Pointer, x: Pointer, weight: Pointer, out: Pointer, width: int, centred: bool, eps: float, offset: float
) -> None:
    sums = simd.full(0.0)
    weighted_sums = simd.full(0.0)
    for i in range(0, width if centred else 0, LANES):
        sums += simd.load(x + i, width - i)
        weighted_sums += simd.load(gradient + i, width - i) * (simd.load(weight + i, width - i) + offset)
    mean = simd.total(sums) / width
    weighted_mean = simd.total(weighted_sums) / width
    squares = simd.full(0.0)
    products = simd.full(0.0)
    for i in range(0, width, LANES):
        y = simd.where(simd.first_lanes(width - i), simd.load(x + i, width - i) - mean, 0.0)
        squares += y * y
        products += y * simd.load(gradient + i, width - i) * (simd.load(weight + i, width - i) + offset)
    factor = 1 / math.sqrt(simd.total(squares) / width + eps)
    along = simd.total(products) / width * factor * factor
    for i in range(0, width, LANES):
        weighted = simd.load(gradient + i, width - i) * (simd.load(weight + i, width - i) + offset) - weighted_mean
        simd.store(out + i, (weighted - (simd.load(x + i, width - i) - mean) * along) * factor, width - i)
