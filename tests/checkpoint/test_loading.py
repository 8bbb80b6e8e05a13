import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from minillm import MinillmError, load, load_model
from minillm.checkpoint import fingerprint
from minillm.checkpoint.find import find
from tests.tiny import edit_config, edit_weights, random_ids, reference_model, write_checkpoint

IDS = torch.tensor([random_ids(12)])
EMBEDDING, HEAD, INDEX = "model.embed_tokens.weight", "lm_head.weight", "model.safetensors.index.json"


def digest(folder, **options):
    return fingerprint(load_model(folder, device="cpu", **options))


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


@pytest.fixture
def sharded(folder, tmp_path):
    reference_model(folder).save_pretrained(tmp_path / "sharded", max_shard_size="30KB")
    return tmp_path / "sharded"


def test_shards_load_and_other_files_are_left_alone(folder, sharded):
    (sharded / "consolidated.safetensors").write_text("not ours")
    assert len(list(sharded.glob("model-*"))) > 4
    assert digest(sharded) == digest(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_parameters_are_ordinary_and_apart_from_the_file(family, original):
    with torch.inference_mode():
        model = load_model(original(family), device="cpu")
    before = fingerprint(model)
    for parameter in model.parameters():
        assert parameter.is_contiguous()
        assert not parameter.requires_grad
        assert not parameter.is_inference()
        parameter.zero_()
    assert digest(original(family)) == before != fingerprint(model)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_conversion_in_chunks(family, original, monkeypatch):
    monkeypatch.setattr("minillm.checkpoint.files._CHUNK_BYTES", 1000)
    stored, half = load_model(original(family), device="cpu"), load_model(original(family), "bfloat16", "cpu")
    torch.testing.assert_close(stored(IDS), reference_model(original(family))(IDS).logits, atol=1e-3, rtol=0)
    assert fingerprint(half) == fingerprint(stored.bfloat16())


@pytest.mark.parametrize(
    ("stored", "loaded"), [(torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.float64, torch.float32)]
)
def test_auto_is_the_dtype_of_the_matrices(folder, stored, loaded):
    edit_weights(folder, lambda tensors: {k: t.to(stored) if t.ndim == 2 else t for k, t in tensors.items()})
    assert {each.dtype for each in load_model(folder, device="cpu").parameters()} == {loaded}


@pytest.mark.parametrize(
    ("change", "tied"),
    [
        (without(HEAD), True),
        (without(EMBEDDING), True),
        (lambda tensors: tensors | {HEAD: tensors[EMBEDDING]}, True),
        (lambda tensors: tensors, False),
    ],
    ids=["embedding only", "head only", "both alike", "both different"],
)
def test_tied_embeddings(folder, change, tied, caplog):
    edit_config(folder, tie_word_embeddings=True)
    edit_weights(folder, change)
    model = load_model(folder, device="cpu")
    assert model.config.tied_embeddings == tied == ("two different matrices" not in caplog.text)
    torch.testing.assert_close(model(IDS), reference_model(folder)(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "buffers"),
    [("llama", ["layers.0.self_attn.rotary_emb.inv_freq"]), ("gpt2", ["h.0.attn.bias", "h.1.attn.masked_bias"])],
)
def test_no_prefix_and_stray_buffers(family, buffers, tmp_path):
    expected = digest(write_checkpoint(tmp_path, family))
    edit_weights(tmp_path, lambda old: {k.removeprefix("model.").removeprefix("transformer."): old[k] for k in old})
    edit_weights(tmp_path, lambda old: old | {name: torch.ones(1, 1, 4, 4, dtype=torch.bool) for name in buffers})
    assert digest(tmp_path) == expected


def test_both_mixtral_layouts(original, tmp_path):
    reference_model(original("mixtral")).save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert b"experts.11.w3" in (original("mixtral") / "model.safetensors").read_bytes()
    assert digest(tmp_path) == digest(original("mixtral"))


def test_logits_cover_the_padded_vocabulary(folder):
    model, tokenizer = load(folder, device="cpu")
    assert (tokenizer.vocab_size, model(IDS).shape[-1]) == (259, 272)


def test_config_saved_by_a_windows_editor(folder):
    expected, path = digest(folder), folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert digest(folder) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(HEAD), "missing the tensor 'lm_head.weight'"),
        (without("model.layers.1.self_attn.k_proj.weight"), "missing the tensor 'layers.1.self_attn.k_proj.weight'"),
        (lambda old: old | {"model.layers.0.mlp.up_proj.bias": torch.ones(80)}, "leftover tensor 'layers.0.mlp.up_"),
        (lambda old: old | {"norm.weight": old["model.norm.weight"]}, "twice"),
        (lambda old: old | {HEAD: old[HEAD].T.contiguous()}, r"shape \[48, 272\]; its config needs \[272, 48\]"),
        (lambda old: old | {HEAD: old[HEAD].to(torch.float8_e4m3fn)}, "quantised .*F8_E4M3"),
        (lambda old: old | {HEAD: old[HEAD].to(torch.int8)}, "quantised .*I8"),
    ],
)
def test_wrong_tensors(folder, change, message):
    edit_weights(folder, change)
    with pytest.raises(MinillmError, match=message):
        load_model(folder)


@pytest.mark.parametrize(
    "extra",
    [
        {"v_head.summary.weight": torch.ones(1, 48), "v_head.summary.bias": torch.ones(1)},
        {"score.weight": torch.ones(2, 48)},
        {"medusa_head.0.linear.weight": torch.ones(48, 48)},
        {"model.position_ids": torch.arange(9)},
        {"model.layers.2.input_layernorm.weight": torch.ones(48)},
        {"model.layers.0.self_attn.o_proj.bias": torch.zeros(48)},
    ],
    ids=min,
)
def test_what_has_no_part_in_the_logits_is_ignored_with_a_notice(folder, extra, caplog):
    expected = digest(folder)
    edit_weights(folder, lambda tensors: tensors | extra)
    assert digest(folder) == expected
    assert f"ignoring the tensor {min(extra).removeprefix('model.')!r}" in caplog.text
    torch.testing.assert_close(
        load_model(folder, device="cpu")(IDS), reference_model(folder)(IDS).logits, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "name", ["lm_head.bias", "model.embed_norm.weight", "model.layers.1.self_attn.q_norm.weight", "model.norm.bias"]
)
def test_what_betrays_another_computation_is_refused(folder, name):
    edit_weights(folder, lambda tensors: tensors | {name: torch.ones(48)})
    with pytest.raises(MinillmError, match=f"leftover tensor '{name.removeprefix('model.')}'"):
        load_model(folder)


def test_the_tensors_tell_whether_a_checkpoint_is_quantised(folder, sharded):
    (sharded / "quantize_config.json").write_text("{}")
    assert digest(sharded) == digest(folder)
    (sharded / INDEX).write_text((sharded / INDEX).read_text().replace("q_proj.weight", "q_proj.qweight"))
    with pytest.raises(MinillmError, match=r"is quantised .*qweight"):
        load_model(sharded)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_cut_weights(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(MinillmError, match=r"model\.safetensors is cut short"):
        load_model(folder)


def test_missing_shard(sharded):
    shard = next(sharded.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(MinillmError, match=f"{shard.name} is missing"):
        load_model(sharded)


def move_in_index(folder, shard):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][HEAD] = shard
    (folder / INDEX).write_text(json.dumps(index))


def test_index_that_disagrees_with_a_shard(sharded):
    move_in_index(sharded, json.loads((sharded / INDEX).read_text())["weight_map"][EMBEDDING])
    with pytest.raises(MinillmError, match=r"missing the tensor 'lm_head\.weight', which .* places in it"):
        load_model(sharded)


@pytest.mark.parametrize(
    "shard", ["../llama/model.safetensors", "{}/model.safetensors", "..\\a.safetensors", "C:a.safetensors", "a.bin", 3]
)
def test_shard_names_stay_in_the_folder(folder, sharded, shard):
    move_in_index(sharded, shard.format(folder) if isinstance(shard, str) else shard)
    with pytest.raises(MinillmError, match="not a safetensors file inside the folder"):
        load_model(sharded)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["pytorch_model.bin"], r"only pickled \(\.bin"),
        (["model-q4.gguf"], "only GGUF"),
        (["adapter_model.safetensors"], "adapter_config.json is missing"),
        (["hf_quant_config.json", "model.pt"], "is quantised"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, files, message):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(MinillmError, match=message):
        load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors"])
def test_lfs_pointers(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(MinillmError, match=f"{name} is a Git LFS pointer"):
        load(folder)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_executed_or_unpickled(folder, tmp_path):
    mark = tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(mark)!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    torch.save(Touch(mark), folder / "pytorch_model.bin")
    load(folder, device="cpu")
    (folder / "model.safetensors").unlink()
    with pytest.raises(MinillmError, match="pickled"):
        load(folder)
    assert not mark.exists()


@pytest.mark.parametrize("options", [{"dtype": "int8"}, {"device": "gpu"}, {"device": "cuda:99"}])
def test_bad_options_are_refused_before_any_search(options):
    with pytest.raises(MinillmError, match=next(iter(options.values()))):
        load("no-such-model", **options)


MEASURE = """
import re, sys
from pathlib import Path
from minillm.checkpoint import load_model

def status(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

before = status("VmRSS")
weights = sum(each.nbytes for each in load_model(*sys.argv[1:], "cpu").parameters())
heavy = {"torch._dynamo", "transformers", "huggingface_hub.hf_api"} & set(sys.modules)
print((status("VmHWM") - before) / weights, *heavy)
"""


@pytest.mark.hub
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_peak_memory_and_no_heavy_imports(dtype):
    """A folder needs no Hub client. A Hub id does, since only the client knows the layout of its cache."""
    folder = find("HuggingFaceTB/SmolLM2-135M-Instruct", None)
    run = subprocess.run([sys.executable, "-c", MEASURE, folder, dtype], capture_output=True, text=True, check=True)
    ratio, *heavy = run.stdout.split()
    assert 0.9 < float(ratio) <= 1.2
    assert not heavy
