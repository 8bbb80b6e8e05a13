"""The check that a kernel must pass before its first use on a GPU, here turned on for the interpreter too."""

from importlib import import_module

import pytest
import torch

pytest.importorskip("triton")

from minillm_kernels import cuda
from minillm_kernels.contract import KernelError
from minillm_kernels.cuda import first_use, layers, plan, rollout
from minillm_kernels.devices import GPU
from tests.kernels.test_attention import one_sequence

pytestmark = pytest.mark.parametrize(("back_end", "dtype"), [("cuda", torch.float16)], indirect=True)


def use(back_end, op, top_k=2, cap=None):
    random, full = back_end.random, {"dtype": torch.float32}
    arguments = {
        "norm": (random(2, 8, **full), random(8), None, 1e-5),
        "activated_linear": (random(2, 8), random(4, 8), None, "silu", True),
        "rotate_and_store": (
            *(random(2, 4, 8, **full), random(2, 2, 4, **full), *random(2, 1, 5, 8)),
            torch.arange(2, device=back_end.device),
        ),
        "attention": (random(1, 2, 8), *random(2, 1, 9, 8), one_sequence(6, 1), 0.3, None, top_k, cap),
        "rollout_step": (random(2, 5, **full), random(5, 2, 8), random(1, 5, 8), random(5, 2, **full), 0.3, None, cap),
    }
    return lambda: getattr(cuda, op)(*arguments[op])


OPS = ["norm", "activated_linear", "rotate_and_store", "rollout_step", "attention"]


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setattr(first_use, "is_gpu", lambda device: True)
    first_use.once.cache_clear()
    yield
    first_use.once.cache_clear()


@pytest.mark.parametrize("op", OPS)
def test_a_sound_kernel_is_checked_once_and_draws_no_random_number(back_end, monkeypatch, op):
    comparisons, compare = [], first_use._compare
    monkeypatch.setattr(first_use, "_compare", lambda *arguments: comparisons.append(compare(*arguments)))
    run, state = use(back_end, op), torch.get_rng_state()
    run()
    assert comparisons
    assert torch.equal(torch.get_rng_state(), state)
    comparisons.clear()
    run()
    assert not comparisons


@pytest.mark.parametrize("op", OPS[:-1])
def test_a_wrong_kernel_is_refused_every_time(back_end, monkeypatch, op):
    home = rollout if op == "rollout_step" else layers
    sound = getattr(home, op)
    monkeypatch.setattr(home, op, lambda *arguments: sound(*arguments) * 1.01)
    for _ in range(2):
        with pytest.raises(KernelError, match=f"{op} .* is wrong"):
            use(back_end, op)()


def test_a_wrong_write_to_the_cache_is_caught(back_end, monkeypatch):
    sound = layers.rotate_and_store
    monkeypatch.setattr(layers, "rotate_and_store", lambda *arguments: sound(*arguments[:-1], arguments[-1].flip(0)))
    with pytest.raises(KernelError, match="effect on its arguments"):
        use(back_end, "rotate_and_store")()


@pytest.mark.parametrize(
    ("complaint", "spoil"),
    [
        ("output", lambda got: got.output[-1].fill_(torch.nan)),
        ("top_index", lambda got: got.top_index[0, 0].add_(1)),
        ("watching", lambda got: got.top_index is None or got.output.mul_(1.001)),
    ],
)
def test_wrong_attention_is_caught(back_end, monkeypatch, complaint, spoil):
    def spoiled(*arguments):
        got = cuda.attend(*arguments)
        spoil(got)
        return got

    monkeypatch.setattr(first_use, "attend", spoiled)
    with pytest.raises(KernelError, match=complaint):
        use(back_end, "attention")()


@pytest.mark.parametrize("op", ["attention", "rollout_step"])
def test_a_kernel_that_drops_the_cap_is_caught(back_end, monkeypatch, op):
    use(back_end, op, cap=50.0)()
    first_use.once.cache_clear()
    for home in ("attend", "rollout"):
        monkeypatch.setattr(import_module(f"minillm_kernels.cuda.{home}"), "unscaled_cap", lambda cap, scale: None)
    with pytest.raises(KernelError, match="is wrong"):
        use(back_end, op, cap=50.0)()


def test_each_compiled_variant_has_its_own_check(back_end, monkeypatch):
    checked = []
    monkeypatch.setattr(first_use, "attention", lambda *arguments: checked.append(arguments[-1]))
    for top_k in (0, 3, 4, 1, 0):
        use(back_end, "attention", top_k)()
    assert checked == [0, 4, 1]


def test_nothing_is_checked_or_planned_during_a_capture(back_end, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    gpu = torch.device(GPU, 0)
    with pytest.raises(RuntimeError, match="once before the capture"):
        first_use.once(first_use.norm, gpu, torch.float16, 8, False, True)
    with pytest.raises(RuntimeError, match="once before the capture"):
        plan.Plan(plan.Problem(gpu, plan.Tiling(16, 64, 4, 3, 2), 1, 1, 1, 9, 9), one_sequence(6, 1))


def test_arguments_that_would_reach_outside_a_tensor_are_refused(back_end):
    random, layout = back_end.random, one_sequence(6, 1)
    cache, slots = random(2, 9, 8), torch.arange(2, device=back_end.device)
    for op, *arguments in [
        (cuda.norm, random(2, 8), random(9), None, 1e-5),
        (cuda.activated_linear, random(2, 8), random(4, 8), random(2), "silu", True),
        (cuda.rotate_and_store, random(2, 6, 8), random(2, 2, 4), cache[:, :5], cache[:, :5], slots),
        (cuda.rotate_and_store, random(3, 6, 8), random(3, 2, 4), cache, cache, slots),
        (cuda.attention, random(1, 3, 8), cache, cache, layout, 1.0, None, 0),
        (cuda.attention, random(1, 2, 8), cache, cache[:, :5], layout, 1.0, None, 0),
        (cuda.attention, random(1, 2, 8), cache, cache, layout, 1.0, None, 65),
        (cuda.rollout_step, random(1, 8).float(), random(9, 2, 8), cache, random(9, 2).float(), 1.0, None),
        (cuda.rollout_step, random(1, 9).float(), random(9, 2, 8), cache, random(9, 1).float(), 1.0, None),
    ]:
        with pytest.raises(ValueError, match="GPU kernels need"):
            op(*arguments)
