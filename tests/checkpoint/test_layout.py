"""The names under which a family's files may store its tensors."""

import pytest
import torch

from minillm import load_model
from minillm.checkpoint import fingerprint
from tests.tiny import edit_weights, reference_model, write_checkpoint


def digest(folder):
    return fingerprint(load_model(folder, device="cpu"))


@pytest.mark.parametrize(("family", "name"), [("gemma3", b"model.language_model.norm"), ("gpt_neox", b"lm_head")])
def test_the_names_that_transformers_has_in_memory(family, name, original, tmp_path):
    reference_model(original(family)).save_pretrained(tmp_path, save_original_format=False)
    assert name in (tmp_path / "model.safetensors").read_bytes()
    assert name not in (original(family) / "model.safetensors").read_bytes()
    assert digest(tmp_path) == digest(original(family))


def test_a_text_tower_with_its_head_stored(tmp_path):
    expected = digest(write_checkpoint(tmp_path, "gemma3"))
    embedding = "language_model.model.embed_tokens.weight"
    edit_weights(tmp_path, lambda old: old | {"language_model.lm_head.weight": old[embedding]})
    assert digest(tmp_path) == expected


def test_pythias_buffers_are_skipped(tmp_path, caplog):
    expected = digest(write_checkpoint(tmp_path, "gpt_neox"))
    names = [f"gpt_neox.layers.1.attention.{name}" for name in ("bias", "masked_bias", "rotary_emb.inv_freq")]
    edit_weights(tmp_path, lambda old: old | dict.fromkeys(names, torch.ones(1, 1, 4, 4, dtype=torch.uint8)))
    assert digest(tmp_path) == expected
    assert "ignoring" not in caplog.text
