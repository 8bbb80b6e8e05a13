import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from minillm import MinillmError, load, load_model, save
from minillm.checkpoint import fingerprint
from tests.tiny import FAMILIES, edit_config, random_ids, reference_model, write_checkpoint

IDS = torch.tensor([random_ids(40)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_reopens(model, folder):
    torch.testing.assert_close(reference_model(folder)(IDS).logits, model(IDS), atol=1e-3, rtol=0)
    assert fingerprint(load_model(folder, device="cpu")) == fingerprint(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_family_layout_is_written(family, original, tmp_path):
    model, tokenizer = load(original(family), device="cpu")
    save(model, tmp_path)
    saved, source = (load_file(folder / "model.safetensors") for folder in (tmp_path, original(family)))
    if family == "gemma3":  # Its text tower is saved as a model of its own.
        source = {name.removeprefix("language_model."): x for name, x in source.items() if "language_model" in name}
    torch.testing.assert_close(saved, source, atol=0, rtol=0)
    assert_reopens(model, tmp_path)
    again, its_tokenizer = load(tmp_path, device="cpu")
    assert again.generation_defaults == model.generation_defaults
    assert its_tokenizer.chat_template == tokenizer.chat_template
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_with_no_source(family, original, tmp_path):
    model = load_model(original(family), device="cpu")
    model.source = None
    save(model, tmp_path)
    assert_reopens(model, tmp_path)


def test_changed_weights_in_shards_leave_the_source_alone(folder, tmp_path):
    before, model = contents(folder), load_model(folder, device="cpu")
    model.layers[1].mlp.down.weight.mul_(2)
    save(model, tmp_path / "new/edited", shard_bytes=40_000)
    assert len(list((tmp_path / "new/edited").glob("model-*-of-*.safetensors"))) > 4
    assert_reopens(model, tmp_path / "new/edited")
    assert contents(folder) == before


def test_dtype_and_untied_embeddings_are_recorded(folder, tmp_path):
    edit_config(folder, tie_word_embeddings=True, torch_dtype="float32", auto_map={"AutoModel": "custom.Model"})
    save(load_model(folder, "bfloat16", "cpu"), tmp_path / "half")
    assert reference_model(tmp_path / "half", "auto").dtype == torch.bfloat16
    config = json.loads((tmp_path / "half/config.json").read_text())
    assert (config["torch_dtype"], config["tie_word_embeddings"], "auto_map" in config) == ("bfloat16", False, False)


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "beta_fast": 3},
        {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0},
        {"rope_type": "longrope", "factor": 4.0, "short_factor": [1.5] * 8, "long_factor": [3.0] * 8},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_a_rope_override_is_what_the_config_would_give_and_is_saved(scaling, tmp_path):
    source = write_checkpoint(tmp_path / "source", max_position_embeddings=20)
    model = load_model(source, device="cpu", rope_scaling=scaling)
    assert model.config.context_limit == 20 * scaling["factor"]
    save(model, tmp_path / "saved")
    assert_reopens(model, tmp_path / "saved")
    edit_config(source, rope_parameters=scaling | {"rope_theta": 500})
    torch.testing.assert_close(model(IDS), reference_model(source)(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("scaling", ["linear:3", "dynamic:2", "yarn:2"])
@pytest.mark.parametrize("family", ["gemma3_text", "gemma3", "gpt_neox"])
def test_a_rope_override_is_saved_in_the_familys_own_spelling(family, scaling, tmp_path):
    source = write_checkpoint(tmp_path / "source", family, max_position_embeddings=30)
    model, plain = load_model(source, device="cpu", rope_scaling=scaling), load_model(source, device="cpu")
    assert model.config.attention == plain.config.attention
    assert (model(IDS[:, :30]) - plain(IDS[:, :30])).abs().max() > 0.1 or (family, scaling) == ("gpt_neox", "dynamic:2")
    save(model, tmp_path / "saved")
    assert_reopens(model, tmp_path / "saved")


def test_what_the_family_cannot_say_is_refused(original, tmp_path):
    with pytest.raises(MinillmError, match="transformers cannot open a phi3 model with linear"):
        save(load_model(original("phi3"), device="cpu", rope_scaling="linear:2"), tmp_path)
    model = load_model(original("llama"), device="cpu")
    model.config = replace(model.config, attention=tuple(x._replace(window=4) for x in model.config.attention))
    with pytest.raises(MinillmError, match="cannot describe"):
        save(model, tmp_path)
    assert not contents(tmp_path)


@pytest.mark.parametrize("target", ["llama", "llama/config.json", "llama/inside", "."])
def test_nothing_is_overwritten(folder, tmp_path, target):
    before = contents(tmp_path)
    with pytest.raises(MinillmError, match="choose a"):
        save(load_model(folder, device="cpu"), tmp_path / target)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("fault", "raised"), [(OSError("disk full"), MinillmError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_a_failure_leaves_nothing(folder, tmp_path, monkeypatch, fault, raised):
    def fail(tensors, path, metadata):
        path.write_text("half")
        raise fault

    monkeypatch.setattr("minillm.checkpoint.saving.save_file", fail)
    with pytest.raises(raised):
        save(load_model(folder, device="cpu"), tmp_path / "new")
    assert list(tmp_path.iterdir()) == [folder]


def test_fingerprint_follows_config_and_weights(folder, original):
    model = load_model(folder, device="cpu")
    digests = [fingerprint(model)]
    assert digests == [fingerprint(load_model(original("llama"), device="cpu"))]
    model.unembed.weight[-1, -1] += 1e-6
    variants = [model, load_model(folder, "float16", "cpu"), load_model(folder, device="cpu", rope_scaling="linear:2")]
    assert len({*digests, *map(fingerprint, variants)}) == 4
