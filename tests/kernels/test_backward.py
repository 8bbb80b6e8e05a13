"""The CPU's backward kernels, against autograd through the reference in float32."""

import numpy as np
import pytest
import torch

from minillm_kernels import Layout, Segment, reference
from minillm_kernels.cpu import backward

pytestmark = pytest.mark.cpu_only


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


def check(compute, x, *frozen, dtype):
    def gradient(ops, given, *others):
        given = given.detach().requires_grad_()
        result = compute(ops, given, *others).float()
        return torch.autograd.grad(result.flatten() @ torch.arange(result.numel()).sin(), given)[0].float()

    got = gradient(backward, x, *frozen)
    expected = gradient(reference, x.float(), *(each.float() for each in frozen))
    assert (got - expected).norm() < expected.norm() * (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("offset", "rounded"), [(0.0, True), (1.0, False)])
def test_norm(dtype, centred, offset, rounded):
    def compute(ops, x, weight, bias):
        return ops.norm(x, weight, bias if centred else None, 1e-2, offset, rounded)

    check(compute, torch.randn(5, 37) + 1, *torch.randn(2, 37).to(dtype), dtype=dtype)


@pytest.mark.parametrize(("n_rows", "n_in", "n_out"), [(1, 37, 6), (19, 100, 530), (8, 48, 256)])
def test_linear_layers(dtype, n_rows, n_in, n_out):
    def compute(ops, x, weight):
        return ops.activated_linear(x, weight, None, "silu", True)

    check(compute, torch.randn(n_rows, n_in).to(dtype), (torch.randn(n_out, n_in) / 8).to(dtype), dtype=dtype)


@pytest.mark.parametrize(("window", "cap"), [(None, None), (4, None), (4, 0.5)])
def test_attention_over_a_shared_prefix(dtype, window, cap):
    layout = Layout.of([Segment(0, 7, 0, 0, 5), Segment(0, 3, 5, 5, 3), Segment(3, 7, 8, 5, 4)], np.r_[5:8, 5:9])
    cos_sin = torch.randn(7, 2, 8)

    def compute(ops, qkv, cache):
        keys, values = (each.clone() for each in cache)
        q = ops.rotate_and_store(qkv, cos_sin, keys, values, torch.arange(5, 12))
        return ops.attention(q, keys, values, layout, 0.1, window, 0, cap).output

    check(compute, torch.randn(7, 10, 24), torch.randn(2, 2, 12, 24).to(dtype), dtype=dtype)
