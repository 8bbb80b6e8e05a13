import sys

import pytest
import torch

import minillm_kernels
from minillm import MinillmError
from minillm.analysis.verify import verify
from minillm.cli.app import main
from minillm.model.rope import Rope
from minillm.text import Tokenizer
from tests.tiny import FAMILIES, edit_weights, write_checkpoint

LIMIT = 160


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), tokenizer=True, max_position_embeddings=LIMIT)


def failures(parity):
    return {(check.name, check.length) for check in parity.checks if not check.passed}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_passes(family, tmp_path):
    window = {"sliding_window": 56} if family in ("mistral", "mixtral", "phi3") else {}
    parity = verify(write_checkpoint(tmp_path, family, tokenizer=True, **window), device="cpu", length=100)
    model_checks = [(name, length) for length in (48, 100) for name in ("logits", "attention", "greedy tokens")]
    assert [(c.name, c.length) for c in parity.checks] == [("token ids", None), ("chat ids", None), *model_checks]
    assert not failures(parity)


@pytest.mark.parametrize("scaling", ["linear:2", "dynamic:2", "yarn:2"])
def test_a_rope_override_is_compared_past_the_original_length(folder, scaling):
    parity = verify(folder, device="cpu", rope_scaling=scaling)
    assert parity.checks[-1].length > LIMIT
    assert not failures(parity)


def test_a_rope_override_of_a_text_tower(tmp_path):
    folder = write_checkpoint(tmp_path, "gemma3", tokenizer=True)
    assert not failures(verify(folder, device="cpu", rope_scaling="linear:5", length=70))


def test_a_dropped_cap_is_caught(tmp_path, monkeypatch):
    attention = minillm_kernels.attention
    monkeypatch.setattr(minillm_kernels, "attention", lambda *arguments: attention(*arguments[:-1]))
    assert ("logits", 48) in failures(
        verify(write_checkpoint(tmp_path, "gemma2", tokenizer=True), "float32", "cpu", length=70)
    )


@pytest.mark.parametrize("length", [56, 100])
def test_prompts_near_the_longrope_boundary(tmp_path, length):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    write_checkpoint(tmp_path, "phi3", tokenizer=True, rope_parameters=rope, original_max_position_embeddings=60)
    assert not failures(verify(tmp_path, device="cpu", length=length))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_passes(folder, dtype):
    assert not failures(verify(folder, dtype, "cpu"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fault_at_long_positions_is_caught(folder, dtype, monkeypatch):
    cos_sin = Rope.cos_sin
    monkeypatch.setattr(
        Rope, "cos_sin", lambda rope, positions, *more, **named: cos_sin(rope, positions.clamp(max=70), *more, **named)
    )
    expected = {(name, LIMIT - 16) for name in ("logits", "attention", "greedy tokens")}
    assert failures(verify(folder, dtype, "cpu")) == expected


@pytest.fixture
def huge_scores(tmp_path):
    """As in Pythia-160M, queries and keys share a large part, so that scores are huge and still close together."""

    def with_offsets(tensors):
        for name in filter(lambda name: name.endswith("query_key_value.bias"), tensors):
            tensors[name].view(3, 3, 16)[:, :2, -1] = 600
        for name in filter(lambda name: name.endswith("query_key_value.weight"), tensors):
            tensors[name].view(3, 3, 16, -1)[:, :2, -1] = 0
        return tensors

    edit_weights(write_checkpoint(tmp_path, "gpt_neox", tokenizer=True), with_offsets)
    return tmp_path


def test_a_model_for_which_float32_is_too_coarse(huge_scores):
    parity = verify(huge_scores, device="cpu", length=70)
    assert not failures(parity)
    assert {check.measure for check in parity.checks if check.name == "attention"} == {
        "RMS difference, against float64"
    }


def test_a_small_fault_is_caught_in_such_a_model_too(huge_scores, monkeypatch):
    cos_sin = Rope.cos_sin
    monkeypatch.setattr(Rope, "cos_sin", lambda *arguments, **named: cos_sin(*arguments, **named) * 1.005)
    assert {("logits", 70), ("attention", 70)} <= failures(verify(huge_scores, device="cpu", length=70))


def test_a_fault_in_a_mixture_of_experts_is_a_mismatch(tmp_path, monkeypatch):
    cos_sin = Rope.cos_sin
    monkeypatch.setattr(Rope, "cos_sin", lambda *arguments, **named: cos_sin(*arguments, **named) * 1.001)
    folder = write_checkpoint(tmp_path, "mixtral", tokenizer=True)
    assert ("logits", 20) in failures(verify(folder, device="cpu", length=20))


def test_nan_attention_is_caught(folder, monkeypatch):
    rows = minillm_kernels.attention_rows
    monkeypatch.setattr(minillm_kernels, "attention_rows", lambda *arguments: rows(*arguments) * torch.nan)
    assert {name for name, _ in failures(verify(folder, device="cpu"))} == {"attention"}


def test_the_command_prints_a_table_and_fails_on_a_mismatch(folder, capsys, monkeypatch):
    def run():
        with pytest.raises(SystemExit) as ending:
            main(["verify", "--model", str(folder), "--device", "cpu"])
        return ending.value.code, capsys.readouterr().out

    code, table = run()
    assert (code, table.count(" ok"), table.count("MISMATCH")) == (0, 8, 0)
    encode = Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *arguments, **options: [1, *encode(*arguments, **options)])
    code, table = run()
    assert (code, table.count("MISMATCH")) == ("error: 1 of 8 checks differ from transformers", 1)


def test_without_transformers(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MinillmError, match="not installed: pip install transformers"):
        verify(folder)
