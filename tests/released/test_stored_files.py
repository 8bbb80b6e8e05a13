"""What 0.1.0 stored still opens, and still means the same. These tests use only documented names and the commands."""

import json
import shutil

import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import minillm
from minillm.analysis import rome
from minillm.analysis.results import METHOD_VERSIONS
from tests.released.runs import EDITED_PROMPT, RUNS, STORED, arguments

RESULTS = STORED / "results"
REPLIES = json.loads((STORED / "replies.json").read_text())
RELATIVE, ABSOLUTE = 1e-3, 1e-5  # for float32 on any processor
HEAD_SOURCES = ["results/detect", "results/detect/head_score.json", "results/detect/top_heads.json"]
MAPS = ["rollout", "baseline", "all_heads", "retrieval_heads", "top_index", "top_weight", "head_mass", "rows"]
# The edit has no original, so its "margin" was only a probability. Its reply starts with "x2", which is not the word x.
EDIT_CHANGES = {"efficacy_margin", "efficacy_margin_before", "efficacy_margin_after", "exact_match_after"}


def read(path):
    if path.suffix == ".json":
        return json.loads(path.read_text())
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    table = pd.read_csv(path, sep="\t", header=None) if path.suffix == ".tsv" else pd.read_csv(path)
    if "measure" in table:  # An edit has more measures today, so they are found by name.
        return {when: rows.set_index("measure").to_dict("index") for when, rows in table.groupby("when")}
    return table.to_dict("list")


def without_edit_changes(stored, parent=None):
    if isinstance(stored, list):
        return list(map(without_edit_changes, stored))
    if not isinstance(stored, dict):
        return stored
    kept = [key for key in stored if EDIT_CHANGES.isdisjoint([key, f"{key}_{parent}"])]
    return {key: without_edit_changes(stored[key], key) for key in kept}


def is_pinned(key):
    """The libraries' versions move on, and the value of the `logit` score is not promised."""
    return key != "versions" and str(key).split("_")[0] != "logit"


def assert_agrees(today, stored, where):
    """Everything that was stored is there today, within rounding. Today's files may have more keys."""
    if isinstance(stored, dict):
        assert stored.keys() <= today.keys(), where
        for key in filter(is_pinned, stored):
            assert_agrees(today[key], stored[key], f"{where}/{key}")
    elif isinstance(stored, list):
        assert len(today) == len(stored), where
        for index, item in enumerate(stored):
            assert_agrees(today[index], item, f"{where}/{index}")
    elif isinstance(stored, float):
        assert today == pytest.approx(stored, rel=RELATIVE, abs=ABSOLUTE), where
    else:
        assert today == stored, where


def assert_folder_agrees(folder, name):
    paths = [path for path in (RESULTS / name).iterdir() if path.suffix in (".json", ".jsonl", ".csv", ".tsv")]
    assert {"run.json", "summary.json"} <= {path.name for path in paths}
    for path in paths:
        stored = without_edit_changes(read(path)) if name == "edit" else read(path)
        assert_agrees(read(folder / path.name), stored, path.name)


def reply(model, tokenizer):
    ids = tokenizer.encode(EDITED_PROMPT)
    return minillm.generate(model, ids, max_tokens=8, sampling=minillm.Sampling.greedy()).tokens


def edited_logits(path):
    model, tokenizer = minillm.load("talker", device="cpu")
    with rome.Edit.load(path).apply(model):
        return model(torch.tensor([tokenizer.encode(f"{EDITED_PROMPT} and some other text")]))


def cached_work(folder):
    """Each file that took long to compute, with its inode, which writing it again would change."""
    paths = [path for kind in ("keys", "text", "prefixes") for path in folder.glob(f"{kind}-*")]
    return {path.name: path.stat().st_ino for path in paths}


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_agrees_with_the_stored_one(name, workplace, command):
    assert command(*arguments(name, "today")) == 0
    assert_folder_agrees(workplace / "today", name)


@pytest.mark.parametrize("name", RUNS)
def test_a_command_takes_its_old_folder_for_its_own(name, workplace, command):
    folder = workplace / "results" / name
    (folder / "summary.json").unlink()  # as if the run had been stopped before its end
    assert command(*arguments(name, f"results/{name}")) == 0
    assert_folder_agrees(folder, name)


@pytest.mark.parametrize("name", [name for name in RUNS if name in METHOD_VERSIONS])
def test_finished_results_are_not_replaced_by_those_of_new_rules(name, workplace, command):
    assert "under other rules" in command(*arguments(name, f"results/{name}"))
    assert_folder_agrees(workplace / "results" / name, name)


def test_an_old_folder_is_refused_to_other_settings(workplace, command):
    (workplace / "results/detect/summary.json").unlink()
    assert "another gate" in command(*arguments("detect", "results/detect"), "--gate", "paper")


@pytest.mark.parametrize("source", HEAD_SOURCES)
def test_the_detection_serves_as_heads(source, workplace, command):
    assert command(*arguments("ablate", "today"), "--heads", source) == 0
    assert read(workplace / "today/summary.json")["recall"] == {"none": 100, "top": 0, "random": 100}


@pytest.mark.parametrize("source", HEAD_SOURCES)
def test_the_detection_compares_with_a_new_one(source, workplace, command, capsys):
    assert command(*arguments("detect", "today")) == 0
    capsys.readouterr()
    assert command("compare", source, "today", "--top", 1) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "Pearson correlation 1.00" in printed
    assert "In both: 1-2" in printed


def test_the_edit_changes_the_reply_as_it_did(workplace):
    model, tokenizer = minillm.load("talker", device="cpu")
    with rome.Edit.load("results/edit/edit.safetensors").apply(model):
        assert reply(model, tokenizer) == REPLIES["after"]
    assert reply(model, tokenizer) == REPLIES["before"] != REPLIES["after"]


def test_the_edit_applies_in_bfloat16(workplace):
    model, tokenizer = minillm.load("talker", dtype="bfloat16", device="cpu")
    rome.Edit.load("results/edit/edit.safetensors").apply(model)
    assert tokenizer.decode(reply(model, tokenizer)[:1]) == "x"


def test_the_edit_serves_as_a_flag_and_only_for_its_own_weights(workplace, command):
    flags = ["--device", "cpu", "--edit", "results/edit/edit.safetensors", "--prompt", EDITED_PROMPT, "--no-chat"]
    assert command("attend", "--model", "talker", *flags, "--max-tokens", 8, "--out", "today") == 0
    assert read(workplace / "today/summary.json")["reply_ids"] == REPLIES["after"]
    assert "other weights" in command("attend", "--model", "copier", *flags)


def test_the_statistics_are_not_computed_again(workplace, command):
    before = cached_work(workplace / "cache")
    assert len(before) == 3
    assert command(*arguments("edit", "today")) == 0
    assert cached_work(workplace / "cache") == before


def test_the_statistics_that_an_edit_uses_are_those_in_the_old_file(workplace, command):
    """With the identity in that file, the edit must become the one that `--covariance identity` makes."""
    (path,) = (workplace / "cache").glob("keys-*")
    size = len(load_file(path)["value"])
    path.unlink()
    save_file({"value": torch.eye(size)}, path)
    assert command(*arguments("edit", "planted")) == 0
    assert command(*arguments("edit", "identity"), "--covariance", "identity") == 0

    planted = edited_logits("planted/edit.safetensors")
    torch.testing.assert_close(planted, edited_logits("identity/edit.safetensors"))
    assert (planted - edited_logits("results/edit/edit.safetensors")).abs().max() > 0.1


def test_statistics_of_the_old_text_equal_the_old_statistics(workplace, command):
    (path,) = (workplace / "cache").glob("keys-*")
    stored = load_file(shutil.move(path, workplace))
    assert command(*arguments("edit", "today")) == 0
    torch.testing.assert_close(load_file(path), stored, rtol=RELATIVE, atol=ABSOLUTE)


def test_the_maps_equal_todays(workplace, command):
    assert command(*arguments("attend", "today")) == 0
    with safe_open(RESULTS / "attend/maps.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "1"
        stored = {name: file.get_tensor(name) for name in MAPS}
    today = load_file(workplace / "today/maps.safetensors")
    for name in set(MAPS) - {"top_index"}:
        torch.testing.assert_close(today[name], stored[name], rtol=RELATIVE, atol=ABSOLUTE)

    # Rounding may swap keys of nearly equal weight, so the indices are judged by the weights that they point at.
    index = today["top_index"]
    assert index.dtype == stored["top_index"].dtype
    assert torch.equal(index.sort().values, stored["top_index"].sort().values)
    pointed_at = stored["rows"].gather(-1, index.clamp(min=0).long()) * (index >= 0)
    torch.testing.assert_close(pointed_at, stored["top_weight"], rtol=RELATIVE, atol=ABSOLUTE)
