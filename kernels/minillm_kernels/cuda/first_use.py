"""Compare each compiled variant of a kernel with the reference, once, before a GPU's results are trusted.

The inputs come from numpy, which leaves torch's random state alone. The reference runs on the CPU in float32.
"""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from minillm_kernels import reference
from minillm_kernels.contract import Activation, KernelError, Layout, Segment
from minillm_kernels.cuda import layers, rollout
from minillm_kernels.cuda.attend import attend
from minillm_kernels.cuda.plan import NO_WINDOW, Plan, Problem, refuse_in_capture
from minillm_kernels.cuda.tiling import Tiling
from minillm_kernels.devices import is_gpu

TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
CAP = 3.0  # It bends the scores of these inputs, but not so far that two of them come to tie.


@cache
def once(check: Callable[..., None], device: torch.device, *variant: Hashable) -> None:
    """Run one of the checks below, unless it has passed before. Raise KernelError if it fails."""
    if not is_gpu(device):  # The test suite covers the interpreter.
        return
    refuse_in_capture(device, "the first use of a kernel")
    try:
        with torch.no_grad():
            check(_Inputs(device), *variant)
    except _Difference as difference:
        raise KernelError(
            f"the kernel for {check.__name__} {variant} is wrong with torch {torch.__version__} and "
            f"Triton {triton.__version__}: {difference}"
        ) from None


class _Difference(Exception):
    pass


class _Inputs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._random = np.random.default_rng(0)

    def real(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape)).to(dtype).to(self.device)

    def coarse(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Quarters, whose sums of products are exact in any order: rounding cannot reorder two scores."""
        return (self.real(dtype, *shape) * 4).round() / 4


def norm(inputs: _Inputs, dtype: torch.dtype, width: int, centred: bool, rounded: bool) -> None:
    x = inputs.real(torch.float32, 11, width) + 1
    bias = inputs.real(dtype, width) if centred else None
    _compare_op(layers.norm, reference.norm, x, inputs.real(dtype, width), bias, 0.1, 1.0, rounded)


def activated_linear(
    inputs: _Inputs, dtype: torch.dtype, n_out: int, biased: bool, activation: Activation, gated: bool
) -> None:
    x = inputs.coarse(dtype, 3, 16) / 4
    weight = inputs.coarse(dtype, n_out, 16)
    bias = inputs.coarse(dtype, n_out) if biased else None
    _compare_op(layers.activated_linear, reference.activated_linear, x, weight, bias, activation, gated)


def rotate_and_store(
    inputs: _Inputs, dtype: torch.dtype, n_all: int, n_kv_heads: int, head_size: int, half: int
) -> None:
    qkv = inputs.real(torch.float32, 3, n_all, head_size)
    cos_sin = inputs.real(torch.float32, 3, 2, half)
    keys, values = (inputs.real(dtype, n_kv_heads, 7, head_size) for _ in range(2))
    slots = torch.tensor([6, 0, 3], device=inputs.device)
    _compare_op(layers.rotate_and_store, reference.rotate_and_store, qkv, cos_sin, keys, values, slots)


def attention(inputs: _Inputs, dtype: torch.dtype, head_size: int, capped: bool, tiling: Tiling, top_k: int) -> None:
    """Check two sequences that share a prefix, and a row that sees no key. They fill more than one tile.

    The keys are taken unsplit, in few splits and in many, since `merge_splits` has a variant for each of the last two.
    """
    n_rows = tiling.lanes // 3 + 4
    n_shared = 5 * tiling.block + 9
    segments = [
        Segment(0, n_rows - 1, 60, 0, n_shared),
        Segment(0, n_rows - 2, 3, n_shared, n_rows - 2),
        Segment(n_rows - 2, n_rows - 1, 55, n_shared, 2),
    ]
    layout = Layout.of(segments, n_shared + np.r_[: n_rows - 2, 1, 0])
    q = inputs.coarse(dtype, n_rows, 6, head_size)
    scale = head_size**-0.5
    cap = CAP if capped else None
    keys = inputs.coarse(dtype, 2, 60 + n_shared, head_size)
    values = inputs.real(dtype, 2, 60 + n_shared, head_size)
    keys[:, 57:60] = values[:, 57:60] = torch.nan

    for n_splits, window in [(1, NO_WINDOW), (2, 4 * tiling.block), (17, NO_WINDOW)]:
        plan = Plan(Problem(inputs.device, tiling, n_rows, 2, 3, keys.shape[1], window), layout, n_splits)
        got = attend(q, keys, values, plan, scale, top_k, cap)
        expected = reference.attention(_exact(q), _exact(keys), _exact(values), layout, scale, window, top_k, cap)
        for name, ours, theirs in zip(got._fields, got, expected, strict=True):
            _compare(name, ours, theirs)
        if top_k and not torch.equal(got.output, attend(q, keys, values, plan, scale, 0, cap).output):
            raise _Difference("watching changes its output")


def rollout_step(inputs: _Inputs, dtype: torch.dtype, head_size: int, capped: bool) -> None:
    """Check more keys and more vectors than one program takes, with and without a window."""
    n_rows = rollout.KEYS + 19
    scale = head_size**-0.5
    cap = CAP if capped else None
    q = inputs.coarse(dtype, n_rows, 4, head_size)
    keys = inputs.coarse(dtype, 2, n_rows, head_size)
    vectors = inputs.real(torch.float32, rollout.VECTORS + 3, n_rows).abs()
    layout = Layout.of([Segment(0, n_rows, 0, 0, n_rows)], np.arange(n_rows))
    for window in (None, 9):
        attended = reference.attention(_exact(q), _exact(keys), _exact(keys), layout, scale, window, 0, cap)
        log_sum_exp = attended.log_sum_exp.to(inputs.device)
        _compare_op(rollout.rollout_step, reference.rollout_step, vectors, q, keys, log_sum_exp, scale, window, cap)


def _compare_op(op: Callable[..., Tensor], reference_op: Callable[..., Tensor], *arguments: Any) -> None:
    copies = [_exact(argument) for argument in arguments]
    _compare("result", op(*arguments), reference_op(*copies))
    for argument, copy in zip(arguments, copies, strict=True):
        _compare("effect on its arguments", argument, copy)


def _exact(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    return x.to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)


def _compare(name: str, got: Any, expected: Any) -> None:
    if not isinstance(got, Tensor):
        return
    tolerance = TOLERANCE[got.dtype] if got.is_floating_point() else 0
    wrong = ~torch.isclose(_exact(got), expected, rtol=tolerance, atol=tolerance)
    if wrong.any():
        raise _Difference(f"its {name} differs from the reference in {int(wrong.sum())} of {wrong.numel()} places")
