"""Every back end against attention written out in float64, one row at a time."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from minillm_kernels import Layout, Segment, attention_rows, reference

OUTPUT_TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def one_sequence(n_keys, n_rows):
    return Layout.of([Segment(0, n_rows, 3, 0, n_keys)], np.arange(n_keys - n_rows, n_keys))


def tree():
    """Five sequences: three under one trunk, two of those under a shared branch, and two on their own."""
    segments = [
        Segment(0, 27, 400, 0, 150),
        Segment(0, 6, 0, 150, 70),
        Segment(0, 1, 80, 220, 9),
        Segment(1, 6, 100, 220, 5),
        Segment(6, 27, 110, 150, 30),
        Segment(27, 28, 150, 0, 1),
        Segment(28, 31, 300, 0, 65),
        Segment(28, 31, 200, 65, 64),
    ]
    return Layout.of(segments, np.r_[228, 220:225, 159:180, 0, 126:129])


def inputs(back_end, layout, n_heads=4, n_kv_heads=2, head_size=None, scale=1.0):
    head_size = head_size or (64 if back_end.ops.__name__.endswith("cpu") else 16)  # 64 reaches both CPU paths
    n_slots = int((layout.segments[:, 2] + layout.segments[:, 4]).max())
    keys, values = back_end.random(2, n_kv_heads, n_slots, head_size).fill_(torch.nan)
    for _, _, slot, _, length in layout.segments:
        keys[:, slot : slot + length] = back_end.random(n_kv_heads, length, head_size, scale=scale)
        values[:, slot : slot + length] = back_end.random(n_kv_heads, length, head_size)
    return back_end.random(len(layout.own_keys), n_heads, head_size, scale=scale), keys, values


def dense_rows(q, keys, values, layout, scale, window, cap=None):
    """Yield each row's visible key indices, scores [head, key] and values [head, key, dimension]."""
    repeats = q.shape[1] // len(keys)
    keys, values = (x.cpu().double().repeat_interleave(repeats, dim=0) for x in (keys, values))
    for row, own in enumerate(layout.own_keys):
        seen = {
            key + i: slot + i
            for first, end, slot, key, length in layout.segments.tolist()
            for i in range(length if first <= row < end else 0)
            if own - (window or own + 1) < key + i <= own
        }
        slots = list(seen.values())
        scores = torch.einsum("hd,hsd->hs", q[row].cpu().double(), keys[:, slots]) * scale
        scores = scores if cap is None else cap * (scores / cap).tanh()
        yield torch.tensor(list(seen), dtype=torch.long), scores, values[:, slots]


def check(back_end, q, keys, values, layout, window=None, top_k=4, cap=None):
    scale = q.shape[-1] ** -0.5
    got = back_end.ops.attention(q, keys, values, layout, scale, window, top_k, cap)
    assert [x.dtype for x in got] == [q.dtype, torch.float32, torch.int32, torch.float32]
    output, log_sum_exp, top_index, top_weight = (x.cpu().double() for x in got)
    for row, (index, scores, v) in enumerate(dense_rows(q, keys, values, layout, scale, window, cap)):
        weights, found = scores.softmax(-1), min(top_k, len(index))
        expected = torch.einsum("hs,hsd->hd", weights, v)
        torch.testing.assert_close(output[row], expected, rtol=0, atol=OUTPUT_TOLERANCE[q.dtype])
        torch.testing.assert_close(log_sum_exp[row], scores.logsumexp(-1), rtol=1e-6, atol=1e-5)
        order = scores.sort(descending=True, stable=True).indices[:, :found]
        assert top_index[row, :, :found].tolist() == index[order].tolist()
        torch.testing.assert_close(top_weight[row, :, :found], weights.gather(1, order), rtol=0, atol=1e-5)
        assert (top_index[row, :, found:] == -1).all()
        assert (top_weight[row, :, found:] == 0).all()


@pytest.mark.parametrize("top_k", [1, 4, 8])
@pytest.mark.parametrize("length", [1, 63, 64, 65])
def test_prompt_rows(back_end, length, top_k):
    layout = one_sequence(length, length)
    check(back_end, *inputs(back_end, layout), layout, top_k=top_k)


@pytest.mark.parametrize(("n_keys", "n_rows"), [(2, 1), (127, 1), (600, 3), (1500, 1), (1111, 7), (200, 50)])
def test_rows_after_a_cached_prefix(back_end, n_keys, n_rows):
    layout = one_sequence(n_keys, n_rows)
    check(back_end, *inputs(back_end, layout), layout)


@pytest.mark.parametrize("shape", [(9, 3, 64), (14, 2, 24), (3, 3, 96), (8, 1, 128), (2, 1, 6), (1, 1, 5), (71, 1, 8)])
def test_ragged_sequences_that_share_prefixes(back_end, shape):
    check(back_end, *inputs(back_end, tree(), *shape), tree())


@pytest.mark.parametrize("window", [1, 8, 100])
@pytest.mark.parametrize("layout", [tree(), one_sequence(20, 20), one_sequence(900, 1)])
def test_windows_keep_indices_absolute(back_end, layout, window):
    check(back_end, *inputs(back_end, layout), layout, window)


@pytest.mark.parametrize("cap", [2.0, 50.0])
@pytest.mark.parametrize(("layout", "window"), [(tree(), None), (one_sequence(70, 70), 9), (one_sequence(900, 1), 800)])
def test_capped_scores_in_heads_of_256(back_end, layout, window, cap):
    q, keys, values = inputs(back_end, layout, 2, 1, 256)
    # Quarters multiply exactly, so rounding cannot reorder two scores.
    check(back_end, (4 * q).round() / 4, (4 * keys).round() / 4, values, layout, window, cap=cap)


@pytest.mark.parametrize("n_rows", [1, 40])
def test_a_cap_holds_from_tiny_scores_to_huge_ones(back_end, n_rows):
    """Each row sees one key, so its log-sum-exp is that key's capped score."""
    sizes = torch.logspace(-3, 4, 2 * 40).view(2, 40)[:, :n_rows].T * torch.tensor([1, -1])
    q, keys = back_end.random(n_rows, 2, 64).zero_(), back_end.random(1, n_rows + 3, 64).fill_(1)
    q[..., 0] = sizes.to(q)
    got = back_end.ops.attention(q, keys, keys, one_sequence(n_rows, n_rows), 0.5, 1, 0, 50.0).log_sum_exp
    torch.testing.assert_close(got.cpu().double(), 50 * (q[..., 0].cpu().double() / 100).tanh(), rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from Triton's interpreter
def test_a_cap_lets_nan_through(back_end):
    q, keys, values = inputs(back_end, one_sequence(8, 8))
    q[5, 1, 0] = torch.nan
    output = back_end.ops.attention(q, keys, values, one_sequence(8, 8), 0.25, None, 0, 2.0).output
    assert output.isnan().any(-1).nonzero().tolist() == [[5, 1]]


def test_rows_that_see_nothing(back_end):
    layout = Layout.of([Segment(1, 4, 0, 10, 5)], np.array([12, 3, 11, 40, 12]))
    check(back_end, *inputs(back_end, layout), layout)


@pytest.mark.parametrize("layout", [one_sequence(70, 70), one_sequence(1500, 1), tree()])
def test_ties_take_the_lowest_index(back_end, layout):
    q, keys, values = inputs(back_end, layout)
    # Small whole numbers make every score exact, and most of them tied.
    check(back_end, q.sign(), keys.sign() * (torch.arange(q.shape[-1], device=q.device) < 2), values, layout, top_k=8)


def test_products_past_the_range_of_float16(back_end):
    layout = one_sequence(90, 30)
    q, keys, values = inputs(back_end, layout)
    q, keys = (q * 2).round() * 128, (keys * 2).round() * 128
    q[..., 0], keys[:, 3:, 0] = 128, torch.arange(90, device=q.device)  # no two scores are close
    assert (q[-1, 0].float() @ keys[0, 3:].float().T).max() > 65504
    check(back_end, q, keys, values, layout, top_k=1)


@pytest.mark.parametrize("layout", [one_sequence(100, 100), one_sequence(1500, 1), tree()])
@pytest.mark.parametrize("cap", [None, 2.0])
def test_top_k_changes_no_bit_of_the_output(back_end, layout, cap):
    q, keys, values = inputs(back_end, layout)
    plain, watched = (back_end.ops.attention(q, keys, values, layout, 0.25, None, top_k, cap) for top_k in (0, 5))
    assert plain.top_index is None
    assert torch.equal(plain.output, watched.output)


@pytest.mark.parametrize("cap", [None, 2.0])
def test_whole_rows(back_end, cap):
    layout, heads = tree(), [3, 0]
    q, keys, values = inputs(back_end, layout)
    got = attention_rows(q, keys, layout, 0.25, 100, heads, cap).cpu()
    for row, (index, scores, _) in enumerate(dense_rows(q, keys, values, layout, 0.25, 100, cap)):
        expected = torch.zeros(2, 229).index_copy(1, index, scores[heads].softmax(-1).float())
        torch.testing.assert_close(got[row], expected, rtol=0, atol=1e-5)


def test_kernels_refuse_what_would_go_wrong_silently(back_end):
    if back_end.ops is reference:
        pytest.skip("torch guards the reference")
    q, keys, values = inputs(back_end, one_sequence(8, 8))
    with pytest.raises(ValueError, match="does not fit"):
        back_end.ops.attention(q, keys, values, one_sequence(9, 8), 1.0, None, 0)
    with pytest.raises(ValueError, match="gradient"):
        back_end.ops.attention(q.requires_grad_(), keys, values, one_sequence(8, 8), 1.0, None, 0)


@pytest.mark.parametrize("back_end", ["cpu"], indirect=True)
@settings(derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(
    n_shared=st.integers(1, 300),
    tails=st.lists(st.tuples(st.integers(1, 9), st.integers(0, 70)), min_size=1, max_size=4),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 5), st.sampled_from([6, 64, 80, 128])),
    window=st.none() | st.integers(1, 200),
    top_k=st.integers(1, 9),
)
def test_any_sequences_under_a_shared_prefix(back_end, n_shared, tails, shape, window, top_k):
    segments, own_keys, slot = [Segment(0, sum(n_rows for n_rows, _ in tails), 0, 0, n_shared)], [], n_shared
    for n_rows, n_past in tails:
        segments.append(Segment(len(own_keys), len(own_keys) + n_rows, slot + 1, n_shared, n_past + n_rows))
        own_keys += range(n_shared + n_past, n_shared + n_past + n_rows)
        slot += 1 + n_past + n_rows
    (n_kv_heads, group, head_size), layout = shape, Layout.of(segments, np.array(own_keys))
    q, keys, values = inputs(back_end, layout, n_kv_heads * group, n_kv_heads, head_size)
    # Quarters multiply exactly, so rounding cannot reorder two scores.
    check(back_end, (4 * q).round() / 4, (4 * keys).round() / 4, values, layout, window, top_k)
