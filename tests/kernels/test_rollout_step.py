"""Every back end against the product with the whole matrix in float64. Errors are relative, entry by entry."""

import pytest
import torch


def check(back_end, vectors, n_heads=4, n_kv_heads=2, head_size=16, window=None, size=1.0, rtol=1e-5, cap=None):
    n_rows, scale = vectors.shape[1], head_size**-0.5
    q = back_end.random(n_rows, n_heads, head_size, scale=size)
    keys = back_end.random(n_kv_heads, n_rows, head_size, scale=size)
    scores = q.cpu().double().transpose(0, 1) @ keys.cpu().double().repeat_interleave(n_heads // n_kv_heads, 0).mT
    distance = torch.arange(n_rows)[:, None] - torch.arange(n_rows)
    scores = scores * scale if cap is None else cap * (scores * scale / cap).tanh()
    scores = scores.masked_fill((distance < 0) | (distance >= (window or n_rows)), -torch.inf)
    log_sum_exp = scores.logsumexp(-1).T.contiguous().float().to(back_end.device)
    got = back_end.ops.rollout_step(vectors.to(back_end.device), q, keys, log_sum_exp, scale, window, cap)
    torch.testing.assert_close(got.cpu().double(), vectors.double() @ scores.softmax(-1).mean(0), rtol=rtol, atol=1e-25)


@pytest.mark.parametrize(("n_vectors", "n_rows"), [(1, 1), (3, 47), (8, 48), (9, 49), (35, 65), (2, 161)])
def test_sizes_around_a_tile(back_end, n_vectors, n_rows):
    check(back_end, torch.rand(n_vectors, n_rows))


@pytest.mark.parametrize("window", [1, 7, 64, 100, 2**40])
def test_windows(back_end, window):
    check(back_end, torch.rand(2, 150), n_heads=2, window=window)


@pytest.mark.parametrize(("n_heads", "n_kv_heads", "head_size"), [(3, 3, 6), (5, 1, 40), (2, 2, 128), (2, 1, 160)])
def test_shapes_of_heads(back_end, n_heads, n_kv_heads, head_size):
    check(back_end, torch.rand(3, 53), n_heads, n_kv_heads, head_size)


@pytest.mark.parametrize(("head_size", "window", "cap"), [(16, None, 0.5), (256, 7, 2.0), (256, None, 50.0)])
def test_capped_scores(back_end, head_size, window, cap):
    check(back_end, torch.rand(3, 53), 2, 1, head_size, window, cap=cap)


def test_small_entries_keep_their_digits_beside_large_ones(back_end):
    check(back_end, torch.logspace(30, -15, 90)[None])


def test_hidden_keys_whose_weights_would_overflow_leave_no_trace(back_end):
    check(back_end, torch.rand(2, 70), window=3, size=10.0, rtol=2e-4)  # Scores of 300 are rounded by 3e-5.
