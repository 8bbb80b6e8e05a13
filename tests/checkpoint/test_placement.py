import pytest
import torch

from minillm import MinillmError, load_model
from minillm.checkpoint.placement import candidates, plan

SIZES = [200, *[100] * 8, 200]  # the embedding, the layers, the output head


@pytest.mark.parametrize(
    ("free", "expected"),
    [
        ({"a": 2000, "b": 2000}, "aaaaaaaaaa"),
        ({"a": 500, "b": 2000}, "bbbbbbbbbb"),
        ({"a": 1200}, "aaaaaaaaaa"),
        ({"a": 1250, "b": 1250}, "aaaaabbbbb"),  # one would hold the weights, but hardly a cache
        ({"a": 800, "b": 800, "c": 800}, "aaaaabbbbb"),
        ({"a": 1200, "b": 400}, "aaaaaaaabb"),
        ({"a": 400, "b": 400, "c": 400}, "aaabbbbccc"),
    ],
)
def test_fewest_devices_evenly_filled(free, expected):
    assert "".join(plan(SIZES, free)) == expected


@pytest.mark.parametrize("free", [{"a": 1199}, {"a": 650, "b": 590}, dict.fromkeys("abcdefghijkl", 199)])
def test_parts_are_never_split(free):
    assert plan(SIZES, free) is None


@pytest.mark.parametrize(("n_gpus", "expected"), [(0, ["cpu"]), (2, ["cuda:0", "cuda:1"])])
def test_auto_takes_the_gpus_if_there_are_any(n_gpus, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: n_gpus)
    assert list(map(str, candidates("auto"))) == expected


def test_each_layer_is_allocated_whole_on_its_device(folder, monkeypatch):
    asked = []

    def empty(shape, dtype, device):
        asked.append(device.index)
        return torch.empty(shape, dtype=dtype)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("minillm_kernels.memory.available", lambda device: 200_000)
    monkeypatch.setattr("minillm_kernels.memory.empty", empty)
    names = [name for name, _ in load_model(folder).named_parameters()]
    assert asked == [0 if name.startswith(("token_embed", "layers.0")) else 1 for name in names]


def test_too_large_is_refused_before_it_allocates(folder, monkeypatch):
    monkeypatch.setattr("minillm_kernels.memory.available", lambda device: 200_000)
    assert load_model(folder, "bfloat16", "cpu").dtype == torch.bfloat16
    monkeypatch.delattr("minillm_kernels.memory.empty")
    with pytest.raises(MinillmError, match=r"in float32 needs 0\.000296 GB for its weights, but cpu has 0\.0002 GB"):
        load_model(folder, device="cpu")
