import json
import re
import socket
import subprocess
import sys
from statistics import fmean

import numpy as np
import pandas as pd
import pytest

from minillm.analysis.retrieval import outcomes

# Ends the process without a chance to tidy up, in the middle of the trials.
KILLED = """
import os
from minillm.analysis import progress
from minillm.cli import app
progress.Bars.__call__ = lambda self, name, done, total: done == 5 and os._exit(9)
app.main()
"""


def inputs(planted, needles=None):
    files = ["--needles", needles or planted / "needles.jsonl", "--haystack", planted / "haystack.txt"]
    return list(map(str, ["--model", planted, *files, "--max-length", 32]))


@pytest.fixture
def detect(planted, command):
    return lambda *flags, needles=None: command("detect", *inputs(planted, needles), *flags)


def read_trials(folder):
    return [json.loads(line) for line in (folder / "trials.jsonl").read_text().splitlines()]


def test_the_files_agree_with_each_other_and_the_table(detect, tmp_path, capsys):
    assert detect("--grid", "percent") == 0
    (folder,) = (tmp_path / "results").iterdir()
    summary, heads = (json.loads((folder / name).read_text()) for name in ("summary.json", "head_score.json"))
    trials = read_trials(folder)

    assert list(heads) == [f"{layer}-{head}" for layer in range(2) for head in range(4)]
    for name, scores in heads.items():
        assert scores == [trial["scores"].get(name, 0) for trial in trials if trial["passed"]]
    assert summary["top_heads"][0] == ["1-2", 1.0]
    assert dict(summary["top_heads"]) == pytest.approx({name: fmean(each) for name, each in heads.items() if any(each)})
    assert summary["settings"].items() >= {"grid": "percent", "max_length": 32, "seed": 0}.items()
    assert {"format_version", "template", "model_fingerprint", "dtype", "versions"} < set(summary)
    for trial in trials:
        assert trial["prompt_ids"][slice(*trial["span"])] == trial["reply_ids"][:-1]
        assert all(trial["scores"].values())

    table = pd.read_csv(folder / "heads.csv").set_index(["layer", "head"])
    assert table[["copy", "logit"]].idxmax().tolist() == [(1, 2)] * 2
    assert np.loadtxt(folder / "kv_heads.tsv")[1, 1] == 1

    out, err = capsys.readouterr()
    assert "1-2 1.000 1.00 to 1.00 100%" in " ".join(out.split())
    assert f"{folder.name}" in out
    assert sum(map(int, re.findall(r"trials: (\d+)/\1\n", err))) == len(trials)


def test_the_same_command_repeats_and_another_is_refused_before_any_work(detect, tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir() if path.is_file()}

    assert detect("--out", "out") == 0
    first = contents()
    assert detect("--out", "out") == 0
    assert contents() == first

    monkeypatch.delattr(outcomes, "generate_each")
    assert "another gate" in detect("--out", "out", "--gate", "paper")
    assert contents() == first


def test_with_no_pass_there_are_replies_and_trials_but_no_ranking(detect, tmp_path, capsys):
    needles = tmp_path / "needles.csv"
    needles.write_text("needle,question,real_needle\nit is a bad \x1b[2J egg.,what?,bad \x1b[2J egg")
    assert "no ranking, as none of the" in detect("--out", "out", "--max-tokens", "12", needles=needles)
    out = capsys.readouterr().out
    assert "wanted 'bad \\x1b[2J egg'" in out
    assert "\x1b" not in out
    assert json.loads((tmp_path / "out/summary.json").read_text())["top_heads"] == []
    assert not (tmp_path / "out/head_score.json").exists()
    assert {trial["passed"] for trial in read_trials(tmp_path / "out")} == {False}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-length", "5000"], "context holds 2,048 tokens"),
        (["--needles", "absent.jsonl"], "cannot read absent.jsonl"),
        (["--haystack", "absent"], "cannot read absent"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(detect, tmp_path, flags, cause):
    (line,) = detect(*flags).splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def assert_same_results(folder, expected):
    assert read_trials(folder) == read_trials(expected)
    pd.testing.assert_frame_equal(*(pd.read_csv(each / "heads.csv") for each in (folder, expected)), atol=1e-4)


def test_a_killed_run_resumes_to_the_same_result(detect, planted, tmp_path, capsys):
    killed = subprocess.run([sys.executable, "-c", KILLED, "detect", *inputs(planted), "--out", "out"], check=False)
    assert killed.returncode == 9
    assert "another seed" in detect("--out", "out", "--seed", 1)
    assert detect("--out", "out") == detect("--out", "whole") == 0
    assert "Short trials: 5 of " in capsys.readouterr().err
    assert_same_results(tmp_path / "out", tmp_path / "whole")


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun asks for libuv, which torch lacks there")
def test_two_processes_share_the_trials_and_give_one_processs_result(detect, planted, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting]
    run = subprocess.run([*torchrun, "-m", "minillm", "detect", *inputs(planted), "--out", "two"], capture_output=True)
    assert (run.returncode, run.stdout.count(b"Report:")) == (0, 1), run.stderr
    assert {path.name for path in (tmp_path / "two").glob(".trials/*/*")} == {"0.jsonl", "1.jsonl"}
    assert detect("--out", "one") == 0
    assert_same_results(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("source", ["", "head_score.json", "top_heads.json"])
def test_heads_go_on_to_ablate_and_compare_in_each_format(detect, command, planted, tmp_path, capsys, source):
    assert detect("--out", "found", "--lengths", 2) == 0
    (needles := tmp_path / "other.csv").write_text("needle,question,real_needle\nit is %JXV52.,what?,JXV52")
    flags = ["--heads", tmp_path / "found" / source, "--top", 1, "--controls", 8, "--out", "out"]
    assert command("ablate", *inputs(planted, needles), *flags) == 0
    recall = json.loads((tmp_path / "out/summary.json").read_text())["recall"]
    assert (recall["none"], recall["top"]) == (100, 0)
    assert recall["random"] > 50
    assert command("compare", "found", tmp_path / "found" / source) == 0
    assert "Pearson correlation 1.00" in " ".join(capsys.readouterr().out.split())
