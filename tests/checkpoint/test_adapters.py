"""LoRA adapters, written by PEFT. The reference is PEFT's own model, unmerged."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from minillm import MinillmError, load, load_model, load_tokenizer, save
from minillm.analysis.verify import verify
from minillm.checkpoint import fingerprint
from tests.checkpoint.tuning import IDS, assert_same_logits, tuned
from tests.tiny import FAMILIES, edit_weights, reference_model, write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore::peft.utils.warning.PeftWarning")

QV = ["q_proj", "v_proj"]


def write_adapter(base, folder, **options):
    tuned(base, **options).save_pretrained(folder)
    return folder


def unmerged(base, adapter, vocab_size=None):
    model = reference_model(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").eval()


def edit_options(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(adapter, change):
    path = adapter / "adapter_model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    path.unlink()
    save_file(tensors, path)


def assert_merges(base, folder, vocab_size=None, **options):
    """The folder and the PeftModel in memory both give the unmerged logits, and the same model."""
    in_memory = tuned(base, vocab_size, **options)
    in_memory.save_pretrained(folder)
    model = load_model(folder, device="cpu")
    assert_same_logits(model, unmerged(base, folder, vocab_size))
    assert_same_logits(model, in_memory)
    assert fingerprint(load_model(in_memory, device="cpu")) == fingerprint(model)
    assert (model(IDS)[..., :256] - reference_model(base)(IDS).logits[..., :256]).abs().max() > 0.1
    return model


@pytest.fixture(scope="module")
def original_adapter(original, tmp_path_factory):
    return write_adapter(original("llama"), tmp_path_factory.mktemp("adapter"), target_modules=QV)


@pytest.fixture
def adapter(original_adapter, tmp_path):
    """An adapter for the tiny Llama that the test may spoil."""
    return shutil.copytree(original_adapter, tmp_path / "adapter")


@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_matrix_of_every_family(family, use_dora, original, tmp_path, monkeypatch):
    monkeypatch.setattr("minillm.checkpoint.merging._BLOCK_ROWS", 20)
    assert_merges(original(family), tmp_path, use_dora=use_dora)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_embedding_and_the_head_of_every_family_are_saved_as_merged(family, original, tmp_path):
    model = assert_merges(original(family), tmp_path / "adapter", target_modules="tables")
    save(model, tmp_path / "merged")
    assert_same_logits(model, reference_model(tmp_path / "merged"))
    assert fingerprint(load_model(tmp_path / "merged", device="cpu")) == fingerprint(model)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {r"1\.self_attn.q_proj": 2, "q_proj": 6, "proj": 1}, "alpha_pattern": {"^model.*v_proj": 1.5}},
        {"layers_to_transform": [1], "target_modules": QV},
        {"target_modules": r".*\.mlp\.(up|down)_proj", "exclude_modules": ["0.mlp.up_proj"]},
        {"modules_to_save": ["input_layernorm", "lm_head"]},
        {"lora_bias": True},
        {"bias": "all"},
        {"bias": "lora_only"},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "orthogonal"},
    ],
    ids=str,
)
def test_options(options, tmp_path):
    assert_merges(write_checkpoint(tmp_path / "base", attention_bias=True, mlp_bias=True), tmp_path / "lora", **options)


@pytest.mark.parametrize("vocab_size", [None, 280])
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({"target_modules": QV}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, False),
        ({"target_modules": QV, "modules_to_save": ["embed_tokens"]}, False),
        ({"target_modules": QV, "modules_to_save": ["lm_head"]}, False),
        ({"target_modules": QV, "modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": QV, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
    ids=str,
)
def test_tied_embeddings(options, stays_tied, vocab_size, tmp_path):
    base = write_checkpoint(tmp_path / "base", tie_word_embeddings=True)
    model = assert_merges(base, tmp_path / "adapter", vocab_size, **options)
    assert (model.config.tied_embeddings, model.config.vocab_size) == (stays_tied, vocab_size or 272)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported"),
        ({"init_lora_weights": "pissa_niter_4"}, "'pissa_niter_4' changed the base"),
        ({"init_lora_weights": "olora"}, "'olora' changed the base"),
        ({"alora_invocation_tokens": [1]}, "'alora_invocation_tokens' is set"),
        ({"layer_replication": [[0, 1]]}, "'layer_replication' is set"),
        ({"target_parameters": ["experts.down_proj"]}, "'target_parameters' is set"),
        ({"trainable_token_indices": [0]}, "'trainable_token_indices' is set"),
        ({"use_something_new": True}, "'use_something_new' is set"),
        ({"use_dora": True}, "needs the tensor .*lora_magnitude_vector"),
        ({"r": 5}, r"the rank 5, but its tensors have the shapes \[4, 48\]"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"rank_pattern": {"(": 2}}, "not a valid pattern"),
        ({"target_modules": ["q_proj"]}, "does not target .*v_proj"),
        ({"layers_to_transform": 0}, "does not target 'model.layers.1"),
        ({"base_model_name_or_path": None}, "names no base model: give one as `base`"),
        ({"base_model_name_or_path": "/gone/base"}, "an adapter for /gone/base, but there is no folder .*`base`"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(adapter, changes, message):
    edit_options(adapter, **changes)
    with pytest.raises(MinillmError, match=message):
        load_model(adapter)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda old: {}, "holds no tensors"),
        (lambda old: {k: t for k, t in old.items() if "1.self_attn.q_proj.lora_B" not in k}, "needs the tensor"),
        (lambda old: {k.replace("layers.1", "layers.2"): t for k, t in old.items()}, "'layers.2.* does not have"),
        (lambda old: old | {"base_model.model.score.weight": torch.ones(2, 48)}, "'score.weight', which its base"),
        (lambda old: old | {"base_model.model.model.norm.weight": torch.ones(9)}, r"shape \[9\], and its base has"),
        (lambda old: old | {"base_model.model.lm_head.weight": torch.ones(280, 48)}, r"needs \[272, 48\]"),
        (lambda old: {k: t.to(torch.int8) for k, t in old.items()}, "is quantised"),
    ],
)
def test_tensors_that_have_no_place(adapter, change, message):
    edit_tensors(adapter, change)
    with pytest.raises(MinillmError, match=message):
        load_model(adapter)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["embed_tokens"], "use_dora": True}, "DoRA on an embedding"),
        ({"lora_bias": True}, "no bias"),
    ],
)
def test_updates_that_have_no_place(folder, tmp_path, options, message):
    with pytest.raises(MinillmError, match=message):
        load_model(write_adapter(folder, tmp_path / "adapter", **options))


def test_settings_of_an_old_release_from_a_windows_editor(adapter, original):
    expected = fingerprint(load_model(adapter, device="cpu"))
    options = {"peft_type": "LORA", "base_model_name_or_path": str(original("llama")), "r": 4, "lora_alpha": 6.0}
    options |= {"target_modules": QV, "enable_lora": None, "merge_weights": False, "fan_in_fan_out": True}
    (adapter / "adapter_config.json").write_text(json.dumps(options, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert fingerprint(load_model(adapter, device="cpu")) == expected


def test_a_pickled_adapter_is_not_opened(adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(MinillmError, match="only a pickled adapter"):
        load(adapter)


def test_another_base(adapter, folder, tmp_path):
    edit_options(adapter, base_model_name_or_path="/gone")
    edit_weights(folder, lambda tensors: {name: tensor * 0.9 for name, tensor in tensors.items()})
    model, _ = load(adapter, device="cpu", base=folder)
    assert_same_logits(model, unmerged(folder, adapter))
    assert (model.source.name, model.source.base) == (str(adapter), str(folder))
    for base, message in (write_checkpoint(tmp_path / "wide", hidden_size=96), "trained on"), (adapter, "itself an"):
        with pytest.raises(MinillmError, match=message):
            load_model(adapter, base=base)
    with pytest.raises(MinillmError, match="is not an adapter"):
        load_model(folder, base=folder)
    with pytest.raises(MinillmError, match="OWNER/NAME@REVISION"):
        load_model(adapter, revision="v2")


def test_whole_weights_beside_an_adapter_are_not_merged_twice(adapter, tmp_path, original, caplog):
    model = load_model(adapter, device="cpu")
    save(model, tmp_path / "merged")
    shutil.copytree(tmp_path / "merged", adapter, dirs_exist_ok=True)
    assert fingerprint(load_model(adapter, device="cpu")) == fingerprint(model)
    assert "has whole weights" in caplog.text
    assert fingerprint(load_model(adapter, device="cpu", base=original("llama"))) == fingerprint(model)


def test_the_adapters_own_tokenizer_and_settings_win(adapter, original, tmp_path):
    def tokenizers():
        model, tokenizer = load(adapter, device="cpu")
        save(model, copy := tmp_path / f"copy{len(list(tmp_path.iterdir()))}")
        return tokenizer, load_tokenizer(adapter), load_tokenizer(copy)

    assert {each.chat_template for each in tokenizers()} == {load_tokenizer(original("llama")).chat_template}
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert {(each.chat_template, each.vocab_size) for each in tokenizers()} == {("{{ messages[0].content }}", 259)}

    theirs = transformers.AutoTokenizer.from_pretrained(original("llama"))
    theirs.add_tokens(["<new>"])
    theirs.save_pretrained(adapter)
    assert [each.encode("<new>") for each in tokenizers()] == [[259]] * 3
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    assert load(adapter, device="cpu")[0].generation_defaults == {"eos_token_id": [7, 258]}
    with pytest.raises(MinillmError, match="inside the checkpoint"):
        save(load_model(adapter, device="cpu"), adapter / "merged")


def test_auto_does_not_round_a_light_adapter_away(adapter, folder, caplog):
    edit_weights(folder, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()})
    assert load_model(adapter, device="cpu", base=folder).dtype == torch.bfloat16
    assert not caplog.text

    edit_options(adapter, lora_alpha=0.01)
    base, exact = load_model(folder, "float32", "cpu"), load_model(adapter, device="cpu", base=folder)
    assert exact.dtype == torch.float32
    rounded = load_model(adapter, "bfloat16", "cpu", base=folder)
    update, kept = (each.layers[0].attn.qkv.weight - base.layers[0].attn.qkv.weight for each in (exact, rounded))
    assert (kept * update).sum() < 0.9 * update.square().sum()
    assert caplog.text.count("bfloat16 rounds away about") == 2
    assert fingerprint(exact.bfloat16()) == fingerprint(rounded)


@pytest.mark.parametrize("rope_scaling", [None, "linear:2"])
def test_verify_compares_with_the_unmerged_adapter(tmp_path, rope_scaling, monkeypatch):
    base = write_checkpoint(tmp_path / "base", tokenizer=True, tie_word_embeddings=True)
    tuned(base, 280, target_modules=[*QV, "embed_tokens"]).save_pretrained(adapter := tmp_path / "adapter")
    assert verify(adapter, length=8, rope_scaling=rope_scaling).passed
    monkeypatch.setattr("minillm.checkpoint.merging.Merged.read_into", lambda self, target: self.base.read_into(target))
    assert not verify(adapter, length=8, rope_scaling=rope_scaling).passed


def test_commands_take_an_adapter_its_base_and_its_edit(editable, command, tmp_path, capsys):
    adapter = write_adapter(editable, tmp_path / "adapter", target_modules=["up_proj"], lora_alpha=1)
    edit_options(adapter, base_model_name_or_path="/gone")
    assert "(--base gives another)" in command("chat", "--model", adapter, "--prompt", "Hi")
    model = ["--model", adapter, "--base", editable]
    fact = ["--prompt", "So {}", "--subject", "Ada(", "--target", "x", "--covariance", "identity"]
    assert command("edit", *model, *fact, "--out", "edited") == 0
    assert json.loads((tmp_path / "edited/summary.json").read_text())["base"] == str(editable)
    chat = ["chat", "--edit", "edited/edit.safetensors", "--prompt", "Hi", "--max-tokens", 2]
    assert command(*chat, *model) == 0
    assert "made for" in command(*chat, "--model", editable)
    assert command("verify", *model, "--length", 8) == 0
