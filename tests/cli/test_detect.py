import json
import logging
from statistics import fmean

import pytest

from minillm.analysis import retrieval
from minillm.cli.app import main
from tests.analysis.planted import write_planted


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return write_planted(tmp_path_factory.mktemp("planted"))


@pytest.fixture
def detect(planted, tmp_path, monkeypatch):
    """Run the command in an empty folder, and return its exit status or error line."""
    monkeypatch.chdir(tmp_path)
    for package in ("minillm", "minillm_kernels"):  # main's handlers would outlive this test's stderr
        monkeypatch.setattr(logging.getLogger(package), "handlers", [])

    def run(*flags, needles=planted / "needles.jsonl"):
        inputs = ["--model", planted, "--needles", needles, "--haystack", planted / "haystack.txt", "--max-length", 32]
        with pytest.raises(SystemExit) as ending:
            main(["detect", *map(str, inputs), *flags])
        return ending.value.code

    return run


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

    out, err = capsys.readouterr()
    assert "1 1-2 1.000 100%" in " ".join(out.split())
    assert f"{folder.name}" in out
    assert f"Trials: {len(trials)}/{len(trials)}" in err


def test_the_same_command_repeats_and_another_is_refused_before_any_work(detect, tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}

    assert detect("--out", "out") == 0
    first = contents()
    assert detect("--out", "out") == 0
    assert contents() == first

    monkeypatch.delattr(retrieval, "run_trials")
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
