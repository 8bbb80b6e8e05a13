"""The tables that share out attention's work, and the fixed-buffer mode that CUDA graphs rely on."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from minillm_kernels import MAX_TOP_K, FixedLayout, Layout, Segment, cuda
from minillm_kernels.cuda import flash
from minillm_kernels.cuda.plan import NO_WINDOW, Plan, Problem
from minillm_kernels.cuda.tiling import Tiling
from minillm_kernels.devices import Card, card_of
from tests.kernels.test_attention import check, inputs, one_sequence, tree

pytestmark = pytest.mark.parametrize(("back_end", "dtype"), [("cuda", torch.float32)], indirect=True)
CPU = torch.device("cpu")


def random_layout(random):
    n_rows, segments, first_key = int(random.integers(1, 14)), [], 0
    for _ in range(random.integers(6)):
        first_row, end_row = sorted(random.integers(n_rows + 1, size=2)) if random.random() < 0.6 else (0, n_rows)
        length = random.integers(30)
        segments.append(Segment(first_row, end_row, random.integers(100), first_key, length))
        first_key += length
    return Layout.of(segments, random.integers(first_key + 1, size=n_rows))


def reads(plan):
    """Follow the tables as the kernel does, and count each (lane, slot, key) that is left unmasked."""
    problem, (lanes, block, *_) = plan.problem, plan.problem.tiling
    own_keys, shares, spans = (table.numpy() for table in plan.tables)
    seen = Counter()
    for first_span, end_span, first_block, end_block, first_lane in shares.reshape(-1, 5):
        for slot, key, length, before, first_row, end_row, first_clear, end_clear in spans.reshape(-1, 8)[
            first_span:end_span
        ]:
            for start in range(max(first_block - before, 0) * block, min((end_block - before) * block, length), block):
                clear = first_clear <= start and start + block <= end_clear
                for lane in range(first_lane, min(first_lane + lanes, problem.n_rows * problem.group)):
                    row = lane // problem.group
                    for i in range(start, start + block):
                        visible = first_row <= row < end_row and 0 <= own_keys[row] - key - i < problem.window
                        seen[lane, slot + i, key + i] += clear or (visible and i < length)
    return +seen


def test_every_visible_key_is_read_once_and_no_other(back_end):
    random = np.random.default_rng(0)
    for _ in range(300):
        layout, group, window = (
            random_layout(random),
            int(random.integers(1, 7)),
            int(random.choice([1, 11, NO_WINDOW])),
        )
        problem = Problem(CPU, Tiling(4, 4, 1, 1, 1), len(layout.own_keys), 1, group, 130, window)
        expected = Counter(
            (lane, slot + i, key + i)
            for first_row, end_row, slot, key, length in layout.segments
            for lane in range(first_row * group, end_row * group)
            for i in range(length)
            if 0 <= layout.own_keys[lane // group] - key - i < window
        )
        assert reads(Plan(problem, layout, n_splits=int(random.integers(1, 6)))) == expected


@pytest.mark.parametrize(("n_rows", "programs"), [(1, 264), (8, 264), (512, 128), (32768, 8192)])
def test_splits_fill_the_card_only_when_tiles_do_not(back_end, n_rows, programs):
    problem = Problem(CPU, Tiling.of(card_of(CPU), n_rows * 4, 128, torch.bfloat16), n_rows, 8, 4, 40000, NO_WINDOW)
    assert problem.n_tiles * 8 * Plan(problem, one_sequence(32768, n_rows)).n_splits == programs


def test_a_shared_prefix_is_read_once(back_end):
    segments = [Segment(0, 8, 0, 0, 6400), *(Segment(i, i + 1, 6400 + i, 6400, 1) for i in range(8))]
    problem = Problem(CPU, Tiling.of(card_of(CPU), 32, 128, torch.bfloat16), 8, 8, 4, 6408, NO_WINDOW)
    spans = Plan(problem, Layout.of(segments, np.full(8, 6400))).tables[2]
    assert spans.view(-1, 8)[:, 2].sum() == 6408


def test_the_longest_list_of_keys(back_end):
    layout = one_sequence(520, 1)
    check(back_end, *inputs(back_end, layout, 2, 1), layout, top_k=MAX_TOP_K)


@pytest.mark.parametrize("window", [None, 600])
def test_a_fixed_layout_launches_alike_at_every_step(back_end, monkeypatch, window):
    launches, launch = [], type(flash.attend_tile).__getitem__

    def recorded(kernel, grid, *arguments, **options):
        tables = arguments[3:6] if kernel is flash.attend_tile else ()
        described = [x.shape if isinstance(x, torch.Tensor) else x for x in arguments]
        launches.append((grid, described, options, [table.data_ptr() for table in tables]))
        launch(kernel, grid)(*arguments, **options)

    branches = [Segment(0, 3, 300, 0, 500), Segment(0, 1, 0, 500, 70), Segment(1, 3, 80, 500, 2)]
    steps = [
        one_sequence(1, 1),
        Layout.of(branches, np.array([569, 500, 501])),
        one_sequence(797, 2),
        one_sequence(5, 1),
    ]
    q, keys, values = back_end.random(4, 2, 16), *back_end.random(2, 1, 800, 16)
    fixed = FixedLayout(n_rows=4, max_segments=3)
    with torch.inference_mode():
        cuda.attention(q, keys, values, fixed, 0.25, window, 4)
    monkeypatch.setattr(type(flash.attend_tile), "__getitem__", lambda kernel, grid: partial(recorded, kernel, grid))
    for step in steps:
        fixed.update(step)
        assert (fixed.segments[: len(step.segments)] == step.segments).all()
        check(back_end, q, keys, values, fixed, window)
    assert len(launches) == 2 * len(steps)
    assert launches == launches[:2] * len(steps)


def test_a_fixed_layout_shares_128k_keys_evenly(back_end):
    fixed = FixedLayout(n_rows=1, max_segments=2)
    problem = Problem(CPU, Tiling.of(card_of(CPU), 4, 128, torch.bfloat16), 1, 8, 4, 2**17 + 3, NO_WINDOW)
    plan = fixed.plans[problem] = Plan(problem, fixed)
    fixed.update(one_sequence(2**17, 1))
    first_block, end_block = plan.tables[1].view(-1, 5)[:, 2:4].T
    assert set((end_block - first_block).tolist()) == {62, 63}
    assert (end_block - first_block).sum() == 2**17 // 64


def test_a_fixed_layout_refuses_what_it_cannot_hold(back_end):
    fixed = FixedLayout(n_rows=31, max_segments=2)
    cuda.attention(back_end.random(31, 1, 16), *back_end.random(2, 1, 500, 16), fixed, 1.0, None, 0)
    for layout in (one_sequence(32, 32), tree(), one_sequence(498, 1)):
        with pytest.raises(ValueError, match="does not fit"):
            fixed.update(layout)


def test_padding_rows_store_nothing(back_end):
    cache = back_end.random(2, 2, 5, 8)
    before, slots = cache.clone(), torch.tensor([-1, 5], device=back_end.device)
    cuda.rotate_and_store(back_end.random(2, 6, 8), back_end.random(2, 2, 4), *cache, slots)
    assert torch.equal(cache, before)


def test_a_captured_graph_follows_updates(back_end):
    if back_end.device == "cpu":
        pytest.skip("graphs need a GPU")
    q, keys, values = inputs(back_end, one_sequence(5000, 1))
    fixed, graph = FixedLayout(n_rows=1, max_segments=1), torch.cuda.CUDAGraph()
    cuda.attention(q, keys, values, fixed, 0.25, None, 4)
    with torch.cuda.graph(graph):
        replayed = cuda.attention(q, keys, values, fixed, 0.25, None, 4)
    for n_keys in (1, 5000, 300):
        fixed.update(one_sequence(n_keys, 1))
        graph.replay()
        torch.testing.assert_close(replayed, cuda.attention(q, keys, values, one_sequence(n_keys, 1), 0.25, None, 4))


@pytest.mark.parametrize("head_size", [160, 256])
def test_a_radeon_multiplies_a_wide_head_in_parts(back_end, monkeypatch, head_size):
    tiling = Tiling.of(Card("gfx1100", 96), 1, head_size, torch.float32)
    assert tiling.part
    monkeypatch.setattr(Tiling, "of", lambda *_: tiling)
    q, keys, values = inputs(back_end, tree(), 2, 1, head_size)
    check(back_end, (4 * q).round() / 4, (4 * keys).round() / 4, values, tree(), 100, cap=3.0)
