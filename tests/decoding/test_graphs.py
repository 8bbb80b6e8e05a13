"""Captured steps against ordinary ones, on the GPU if there is one.

Without a GPU, the Triton kernels also run the padded step in their interpreter. A "replay" is then the captured
function called again: that function holds the first batch, so only the fixed buffers can bring it a new one.
"""

import pytest
import torch

import minillm
import minillm_kernels
from minillm import Watch, hooks
from minillm.decoding import graphs
from minillm.model.layers import Norm
from minillm_kernels import Captured
from tests.compare import assert_same_generation
from tests.tiny import FAMILIES, random_ids, write_checkpoint

pytestmark = pytest.mark.usefixtures("needs_graphs")
TRUNK = random_ids(9)
PROMPTS = [[*TRUNK, 1, 2], [*TRUNK, 3], [5, 6]]
WATCH = Watch(2, {"a": range(2)}, [(0, 1)])


@pytest.fixture
def with_graphs(monkeypatch):
    """Run a function with graphs off and then on. Return both results and the number of replays of each graph."""

    def run(function, capture=minillm_kernels.capture):
        replays = []

        def counted(compute, device):
            (result, replay), index = capture(compute, device), len(replays)
            replays.append(0)
            return Captured(result, lambda: replays.__setitem__(index, replays[index] + 1) or replay())

        monkeypatch.setattr(minillm_kernels, "capture", counted)
        with monkeypatch.context() as without:
            without.setattr(graphs, "GRAPH_ROWS", {})
            ordinary = function()
        return ordinary, function(), replays

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_give_the_same(family, tmp_path, with_graphs):
    model = minillm.load_model(write_checkpoint(tmp_path, family))
    ordinary, fixed, replays = with_graphs(
        lambda: minillm.generate_many(model, PROMPTS, max_tokens=12, watch=WATCH, drafts=False)
    )
    assert replays == ([] if model.config.n_experts else [9])
    for got, wanted in zip(fixed, ordinary, strict=True):
        assert_same_generation(got, wanted)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run real CUDA graphs")
@pytest.mark.parametrize(
    ("family", "one_layer"),
    [("llama", {"num_hidden_layers": 1}), ("gpt2", {"n_layer": 1}), ("gemma2", {"num_hidden_layers": 1})],
)
def test_a_padded_step_gives_the_same_on_the_triton_kernels(family, one_layer, tmp_path, with_graphs, monkeypatch):
    cuda = pytest.importorskip("minillm_kernels.cuda")
    monkeypatch.setattr(minillm_kernels, "_kernels", lambda device: cuda)
    monkeypatch.setitem(graphs.GRAPH_ROWS, "cpu", graphs.GRAPH_ROWS[minillm_kernels.devices.GPU])
    model = minillm.load_model(write_checkpoint(tmp_path, family, **one_layer))
    ordinary, fixed, replays = with_graphs(
        lambda: minillm.generate_many(model, PROMPTS, max_tokens=5, watch=WATCH, drafts=False),
        capture=lambda compute, device: (result := compute(), lambda: result.copy_(compute())),
    )
    assert replays == [2]
    for got, wanted in zip(fixed, ordinary, strict=True):
        assert_same_generation(got, wanted)


def test_one_graph_serves_every_trial(tiny, with_graphs, monkeypatch):
    monkeypatch.setattr("minillm.decoding.waves.LARGEST_WAVE", 1)
    ordinary, fixed, replays = with_graphs(lambda: minillm.generate_many(tiny, PROMPTS, max_tokens=2, drafts=False))
    assert replays == [3]
    assert fixed == ordinary


def test_a_reply_outgrows_its_cache(tiny, with_graphs, monkeypatch):
    monkeypatch.setattr("minillm.decoding.reply.SPARE_SLOTS", 6)
    ordinary, fixed, replays = with_graphs(lambda: minillm.generate(tiny, TRUNK, max_tokens=16, drafts=False))
    assert len(replays) == 2
    assert fixed == ordinary


@pytest.mark.parametrize("kind", ["our hook", "torch's hook", "patched module", "patched class"])
def test_no_python_of_the_user_is_skipped(tiny_folder, with_graphs, monkeypatch, kind):
    model, calls, forward = minillm.load_model(tiny_folder), [], Norm.forward

    def counted(norm, x):
        calls.extend([1] * (norm is model.final_norm))
        return forward(norm, x)

    given = [hooks.Hook("resid", lambda x, where: calls.append(1), [0], "decode")] if kind == "our hook" else []
    if kind == "torch's hook":
        model.final_norm.register_forward_hook(lambda *_: calls.append(1))
    elif kind == "patched module":
        model.final_norm.forward = lambda x: counted(model.final_norm, x)
    elif kind == "patched class":
        monkeypatch.setattr(Norm, "forward", counted)
    _, _, replays = with_graphs(lambda: minillm.generate(model, TRUNK, max_tokens=6, hooks=given, drafts=False))
    assert (len(calls), replays) == (12, [])
