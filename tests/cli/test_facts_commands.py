import json

import pandas as pd
import pytest
import torch

import minillm
from tests.tiny import reference_model

FACT = ["--prompt", "So {}", "--subject", "Ada("]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_trace_writes_its_maps_and_says_when_the_fact_is_unknown(command, editable, tmp_path, capsys):
    flags = ["--prompt", "$<b>塔$ is", "--subject", "塔", "--target", "xyz", "--kind", "mlp,hidden"]
    assert command("trace", "--model", editable, *flags, "--out", "out") == 0
    assert "hardly knows this fact" in capsys.readouterr().out
    found, table = summary(tmp_path / "out"), pd.read_csv(tmp_path / "out/effects.csv")
    assert torch.tensor(found["scores"]["mlp"]).shape == (len(found["tokens"]), 4)
    assert table.effect.max() == pytest.approx(
        torch.tensor(list(found["scores"].values()), dtype=torch.double).max() - found["p_corrupt"]
    )
    assert "<b>塔" not in (tmp_path / "out/report.html").read_text()


def test_trace_averages_a_file(command, planted, tmp_path):
    (tmp_path / "facts.csv").write_text("prompt,subject,target\na (B or (,B,B\nb (C or (,C,D\nthe (Z then (,Z,Z\n")
    assert command("trace", "--model", planted, "--facts", "facts.csv", "--out", "out") == 0
    assert pd.read_json(tmp_path / "out/facts.jsonl", lines=True).known.tolist() == [True, True, False]
    assert summary(tmp_path / "out")["total_effect"] > 0.1
    assert summary(tmp_path / "out")["input_file"]["n_read"] == 3


def test_an_edit_reaches_other_commands_and_transformers(command, editable, tmp_path):
    source = {path.name: path.read_bytes() for path in editable.iterdir()}
    assert command("edit", "--model", editable, *FACT, "--target", "x", "--out", "out", "--save-model", "saved") == 0
    assert {path.name: path.read_bytes() for path in editable.iterdir()} == source
    ids = torch.tensor([(tokenizer := minillm.load_tokenizer(tmp_path / "saved")).encode("So Ada(")])
    assert tokenizer.decode([reference_model(tmp_path / "saved")(ids).logits[0, -1].argmax()]) == "x"

    edit = ["--edit", "out/edit.safetensors"]
    assert command("trace", "--model", editable, *FACT, *edit, "--out", "traced") == 0
    assert summary(tmp_path / "traced")["target"] == "x"
    assert "made for other weights" in command("chat", "--model", "saved", *edit, "--prompt", "Hi")
    assert "never overwrites" in command("edit", "--model", editable, "--save-model", "saved")


def test_a_file_of_facts_is_scored_before_and_after(command, editable, tmp_path):
    (tmp_path / "facts.csv").write_text(
        "prompt,subject,target,original,paraphrase,neighbour\na {},Ada(,x,q,So {},Jo (\na {},Bob[,y,q,,\n"
    )
    assert command("edit", "--model", editable, "--facts", "facts.csv", "--out", "out") == 0
    scores = pd.read_csv(tmp_path / "out/scores.csv").set_index(["when", "measure"])
    assert scores.loc["after", "efficacy"]["mean"] == 100
    assert {"paraphrase", "neighbourhood", "score", "fluency"} < set(summary(tmp_path / "out")["before"])
