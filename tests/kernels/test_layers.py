"""Norms, linear layers and RoPE on every back end, against the reference on the same values in float32."""

import numpy as np
import pytest
import torch

from minillm_kernels import Layout, Segment, reference

# A result may be rounded to its dtype, and the two factors of a gated one each once more.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def exact(op, *arguments):
    return op(*(x.float() if isinstance(x, torch.Tensor) else x for x in arguments))


def assert_close(got, expected, dtype):
    torch.testing.assert_close(got.float(), expected, rtol=ROUNDING[dtype], atol=ROUNDING[dtype])


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(1, 576), (70, 37), (5, 3, 16)])
def test_norm(back_end, shape, centred):
    x = back_end.random(*shape, scale=3, dtype=torch.float32) + 2
    weight, bias = back_end.random(shape[-1]), back_end.random(shape[-1]) if centred else None
    got = back_end.ops.norm(x, weight, bias, 1e-2)
    assert got.dtype == back_end.dtype
    assert_close(got, exact(reference.norm, x, weight, bias, 1e-2), back_end.dtype)


def test_a_norm_adds_its_offset_in_float32_and_need_not_round(back_end):
    x, weight = back_end.random(40, 37, dtype=torch.float32), back_end.random(37, scale=0.01)
    expected = x * (x.square().mean(-1, keepdim=True) + 1e-2).rsqrt() * (1 + weight.float())
    torch.testing.assert_close(back_end.ops.norm(x, weight, None, 1e-2, 1.0, False), expected, rtol=1e-5, atol=0)
    assert_close(back_end.ops.norm(x, weight, None, 1e-2, 1.0, True), expected, back_end.dtype)


SHAPES = [(1, 64, 48), (1, 37, 5), (3, 70, 131), (7, 96, 8), (16, 2, 16), (17, 33, 47), (49, 130, 257), (111, 64, 300)]


def linear_inputs(back_end, n_rows, n_in, n_out, biased):
    weight = back_end.random(n_out, n_in, scale=n_in**-0.5)
    return back_end.random(n_rows, n_in), weight, back_end.random(n_out) if biased else None


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_linear(back_end, shape, biased):
    arguments = linear_inputs(back_end, *shape, biased)
    got = back_end.ops.linear(*arguments)
    assert got.dtype == torch.float32
    assert_close(got, exact(reference.linear, *arguments), back_end.dtype)


@pytest.mark.parametrize(
    ("activation", "gated"), [("silu", True), ("gelu_tanh", False), ("gelu", True), ("relu", False)]
)
@pytest.mark.parametrize("shape", SHAPES[1::2])
def test_activated_linear(back_end, shape, activation, gated):
    n_rows, n_in, n_out = shape
    arguments = (*linear_inputs(back_end, n_rows, n_in, n_out * (1 + gated), biased=n_rows > 1), activation, gated)
    got = back_end.ops.activated_linear(*arguments)
    assert got.dtype == back_end.dtype
    assert_close(got, exact(reference.activated_linear, *arguments), back_end.dtype)


@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_activations_far_from_zero(back_end, activation):
    x = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([-6e4, -200, 200, 6e4])])[:, None]
    arguments = (x.to(back_end.device, back_end.dtype), back_end.random(1, 1).fill_(1), None, activation, False)
    assert_close(
        back_end.ops.activated_linear(*arguments), exact(reference.activated_linear, *arguments), back_end.dtype
    )


@pytest.mark.parametrize("dtype", [torch.float16])
@pytest.mark.parametrize("head", [0, 2], ids=["query", "key"])
def test_an_overflow_of_float16_reaches_the_output_of_attention(back_end, head):
    """As an infinity, it would give scores of -inf, and so read as a key that cannot be seen."""
    qkv = back_end.random(3, 4, 16, dtype=torch.float32).abs()
    qkv[2, head, 5] = -7e4
    cache, slots = back_end.random(2, 1, 3, 16), torch.arange(3, device=back_end.device)
    q = back_end.ops.rotate_and_store(qkv, qkv.new_zeros(3, 2, 0), *cache, slots)
    layout = Layout.of([Segment(0, 3, 0, 0, 3)], np.arange(3))
    assert back_end.ops.attention(q, *cache, layout, 0.25, None, 0).output[2, 0].isnan().all()


@pytest.mark.parametrize(("n_rows", "head_size", "turned"), [(1, 64, 64), (40, 24, 24), (3, 96, 72), (2, 5, 0)])
def test_rotate_and_store(back_end, n_rows, head_size, turned):
    qkv = back_end.random(n_rows, 6 + 2 * 2, head_size, dtype=torch.float32)
    cos_sin = back_end.random(n_rows, 2, turned // 2, dtype=torch.float32)
    slots = torch.randperm(50)[:n_rows].to(back_end.device)
    cache = back_end.random(2, 2, 50, head_size)
    expected_cache = cache.to(torch.float32, copy=True)
    expected = reference.rotate_and_store(qkv, cos_sin, *expected_cache, slots)
    got = back_end.ops.rotate_and_store(qkv, cos_sin, *cache, slots)
    assert got.dtype == back_end.dtype
    assert_close(got, expected, back_end.dtype)
    assert_close(cache, expected_cache, back_end.dtype)
