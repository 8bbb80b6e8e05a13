"""What transformers ignores in a config is ignored with a notice, and what it uses is implemented or refused."""

import inspect
import json
import re
from dataclasses import replace

import pytest
import torch
import transformers

from minillm import MinillmError, load_model, save
from minillm.analysis.verify import verify
from minillm.checkpoint import fingerprint
from minillm.checkpoint.config import parse_config, read_config
from minillm.checkpoint.families import FAMILIES, TEXT_TOWERS
from tests import tiny
from tests.checkpoint.test_config import LLAMA, TRAINED
from tests.tiny import edit_config, edit_weights, random_ids, reference_model, write_checkpoint

IDS = torch.tensor([random_ids(40)])
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 500.0, TRAINED: 512}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def assert_as_in_transformers(folder):
    ours = load_model(folder, device="cpu")(IDS)
    torch.testing.assert_close(ours, reference_model(folder)(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes", "ignored"),
    [
        ("qwen3", {"rope_parameters": YARN | {"attn_factor": 0.88}}, "attn_factor"),
        ("llama", {"rope_parameters": {"factor": 2.0}}, "factor"),
        ("llama", {"rope_scaling": YARN}, "rope_parameters"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"attn_logit_softcapping": 1.0}, "attn_logit_softcapping"),
        ("mistral", {"attention_bias": True}, "attention_bias"),
        ("gpt2", {"rope_theta": 9}, "rope_theta"),
        ("gpt_neox", {"rope_theta": 9, "rope_parameters": None}, "rope_theta"),
        ("gpt_neox", {"partial_rotary_factor": 1.0, "rope_parameters": None}, "partial_rotary_factor"),
        ("gemma3_text", {"attn_logit_softcapping": 1.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 4.0}}, "factor"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 9.0}}, "rope_theta"),
        ("olmo2", {"clip_qkv": 0.1}, "clip_qkv"),
    ],
)
def test_what_transformers_ignores_gets_a_notice(family, changes, ignored, tmp_path, caplog):
    edit_config(write_checkpoint(tmp_path, family), **changes)
    assert_as_in_transformers(tmp_path)
    assert f"config.json: {ignored} is ignored, as in transformers." in caplog.text


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"n_head": 6, "num_attention_heads": 3}),
        ("mixtral", {"num_local_experts": 8, "num_experts": 12}),
        *(
            ("llama", {"hidden_act": name})
            for name in ("gelu_fast", "gelu_accurate", "gelu_python", "gelu_python_tanh")
        ),
    ],
)
def test_other_names_for_the_same_thing(family, changes, tmp_path):
    edit_config(write_checkpoint(tmp_path, family), **changes)
    assert_as_in_transformers(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"is_causal": False}, {"per_layer_config": {"1": {"hidden_act": "relu"}}}, {"attention_chunk_size": 8}],
    ids=lambda change: next(iter(change)),
)
def test_what_transformers_uses_and_we_lack_is_refused(change):
    with pytest.raises(MinillmError, match=f"{next(iter(change))}: .* is not supported"):
        parse_config(LLAMA | change)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gemma3"])
def test_bidirectional_gemma_is_refused(family):
    values = LLAMA | {"model_type": TEXT_TOWERS.get(family, family)}
    values |= {"use_bidirectional_attention": True}
    with pytest.raises(MinillmError, match="use_bidirectional_attention: true is not supported"):
        parse_config({"model_type": family, "text_config": values} if family == "gemma3" else values)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_what_transformers_saves_gets_no_notice(family, tmp_path, caplog):
    read_config(write_checkpoint(tmp_path, family))
    assert not [record for record in caplog.records if record.name.startswith("minillm")]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_names_every_key_that_transformers_reads(name, monkeypatch):
    """A strict family refuses the keys that it does not name, so this fails on any key that has been overlooked."""
    family = FAMILIES[name]
    monkeypatch.setitem(FAMILIES, name, replace(family, ignores_other_keys=False))
    source = inspect.getsource(inspect.getmodule(getattr(transformers, family.architecture)))
    source = source.partition("class Gemma3MultiModalProjector")[0]
    values = transformers.AutoConfig.for_model(name).to_dict()
    read = set(re.findall(r'(?:config\.|attr\((?:self\.)?config, ")(\w+)', source)) - family.read_keys
    given = {key for key, value in values.items() if value is not None}
    unused = {"attn_logit_softcapping"} if name == "gemma3_text" else set()  # It is stored, and never applied.
    parse_config(values | dict.fromkeys(read - {*given, *family.only_values, *unused}, 1))


def test_every_family_has_a_tiny_model_for_the_parity_tests():
    """No key says that Gemma 1 scales its embeddings. Only a comparison with transformers shows such a thing."""
    assert {*FAMILIES, *TEXT_TOWERS} == set(tiny.FAMILIES)


def test_a_new_family_refuses_keys_that_it_does_not_name(monkeypatch):
    llama = FAMILIES["llama"]
    new = type(llama)(architecture="GraniteForCausalLM", design=llama.design, keys=llama.keys, defaults=llama.defaults)
    monkeypatch.setitem(FAMILIES, "granite", new)
    with pytest.raises(MinillmError, match="_multiplier' may change the computation"):
        parse_config(transformers.AutoConfig.for_model("granite").to_dict())


def test_float_weights_under_a_leftover_quantization_config(folder, tmp_path, caplog):
    expected = fingerprint(load_model(folder, device="cpu"))
    edit_config(folder, quantization_config=FP8)
    model = load_model(folder, device="cpu")
    assert fingerprint(model) == expected
    assert "quantization_config is ignored, as the weights are plain floats" in caplog.text
    save(model, tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()
    assert verify(folder, device="cpu", length=20).passed


def test_float_weights_with_a_quantisers_scales_are_refused(folder):
    edit_config(folder, quantization_config=FP8)
    edit_weights(folder, lambda old: old | {"model.layers.0.mlp.up_proj.weight_scale_inv": torch.ones(1, 1)})
    with pytest.raises(MinillmError, match="weight_scale_inv"):
        load_model(folder)


def test_an_index_shows_quantisation_before_any_shard_is_there(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"quantization_config": {"quant_method": "awq"}}))
    index = {"weight_map": {"model.layers.0.mlp.up_proj.qweight": "a.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(MinillmError, match=r"is quantised .*qweight"):
        read_config(tmp_path)
