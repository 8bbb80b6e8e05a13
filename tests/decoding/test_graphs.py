"""The fixed-buffer step against the ordinary one. Without a GPU, it runs in Triton's interpreter, and a "replay" is
the captured function called again: that function holds the first batch, so only the buffers can bring it a new one."""

import pytest
import torch

import minillm
import minillm_kernels
from minillm import Watch, hooks
from minillm.decoding import graphs
from tests.compare import assert_same_generation
from tests.tiny import random_ids, write_checkpoint

pytest.importorskip("triton")
TRUNK = random_ids(9)
PROMPTS = [[*TRUNK, 1, 2], [*TRUNK, 3], [5, 6]]


@pytest.fixture(params=["llama", "gpt2"])
def model(request, tmp_path):
    one_layer = {"n_layer": 1} if request.param == "gpt2" else {"num_hidden_layers": 1}
    return minillm.load_model(write_checkpoint(tmp_path, request.param, **one_layer))


@pytest.fixture
def with_graphs(monkeypatch):
    """Run a function with graphs off and then on. Return both results and the number of replays of each graph."""

    def run(function):
        monkeypatch.setattr(graphs, "GRAPH_DEVICES", set())
        ordinary, replays, capture = function(), [], graphs.capture
        if not torch.cuda.is_available():
            from minillm_kernels import cuda

            monkeypatch.setattr(minillm_kernels, "_kernels", lambda device_type: cuda)

        def counted(compute, device):
            replay, index = capture(compute, device) if device.type == "cuda" else compute, len(replays)
            replays.append(0)
            return lambda: replays.__setitem__(index, replays[index] + 1) or replay()

        monkeypatch.setattr(graphs, "capture", counted)
        monkeypatch.setattr(graphs, "GRAPH_DEVICES", {"cpu", "cuda"})
        return ordinary, function(), replays

    return run


@pytest.mark.parametrize(("watch", "expected"), [(Watch(2), [3]), (Watch(2, {"a": range(2)}, [(0, 1)]), [])])
def test_a_padded_batch_gives_the_same(model, with_graphs, watch, expected):
    ordinary, fixed, replays = with_graphs(
        lambda: minillm.generate_many(model, PROMPTS, max_tokens=5, watch=watch, drafts=False)
    )
    assert replays == expected
    for got, wanted in zip(fixed, ordinary, strict=True):
        assert_same_generation(got, wanted)


def test_one_graph_serves_every_trial(tiny, with_graphs, monkeypatch):
    monkeypatch.setattr("minillm.decoding.runner.LARGEST_WAVE", 1)
    ordinary, fixed, replays = with_graphs(lambda: minillm.generate_many(tiny, PROMPTS, max_tokens=2, drafts=False))
    assert replays == [4]
    assert fixed == ordinary


@pytest.mark.parametrize("kind", ["ours", "torch"])
def test_no_hook_is_skipped(model, with_graphs, kind):
    calls = []
    given = [hooks.Hook("resid", lambda x, where: calls.append(1), scope="decode")] if kind == "ours" else []
    if kind == "torch":
        model.final_norm.register_forward_hook(lambda *_: calls.append(1))
    _, _, replays = with_graphs(lambda: minillm.generate(model, TRUNK, max_tokens=4, hooks=given, drafts=False))
    assert (len(calls), replays) == (8, [])
