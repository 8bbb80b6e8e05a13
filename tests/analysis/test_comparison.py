import json
import shutil

import numpy as np
import pytest
import torch

import minillm
from minillm import MinillmError
from minillm.analysis.retrieval import compare, detect
from minillm.analysis.retrieval.compared import Side, labels_for, step_order

COPY_HEAD = (1, 2)


@pytest.fixture(scope="module")
def detect_planted(planted):
    def run(gain=1.0, **options):
        """Detect on the planted model, with the queries and keys of its last layer scaled."""
        model, tokenizer = minillm.load(planted)
        config = model.config
        model.layers[1].attn.qkv.weight[: config.n_heads * config.head_size] *= gain
        inputs = {"needles": planted / "needles.jsonl", "haystack": planted / "haystack.txt"}
        return detect(model, tokenizer, **inputs, **{"max_length": 32, "lengths": 1} | options)

    return run


@pytest.fixture(scope="module")
def steps(detect_planted, tmp_path_factory):
    """The folders of three training steps as a shell lists them. In step0 the copy head has not formed."""
    root = tmp_path_factory.mktemp("steps")
    for revision, gain in {"step0": 0.0, "step1000": 1.0, "step200": 0.9}.items():
        detection = detect_planted(gain)
        detection.run["revision"] = revision
        detection.save(root / f"at-{revision}")
    return sorted(root.iterdir())


def test_any_number_of_sources_in_any_form():
    tables = list(torch.rand(3, 4, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))
    found = compare(*tables, top=3)
    assert torch.equal(found.scores, torch.stack(tables))
    correlations = np.corrcoef([table.flatten() for table in tables])
    assert {pair: each.pearson for pair, each in found.pairs.items()} == pytest.approx(
        {pair: correlations[pair] for pair in [(0, 1), (0, 2), (1, 2)]}
    )
    assert found.pearson == found.pairs[0, 2].pearson == compare(first=tables[0], second=tables[2]).pearson
    tops = [{divmod(index, 5) for index in table.flatten().topk(3).indices.tolist()} for table in tables]
    assert (set(found.heads), set(found.shared)) == (set.union(*tops), set.intersection(*tops))
    assert found.summary() == compare(tables, top=3).summary() == compare(iter(tables), top=3).summary()
    assert compare({"b": tables[0], "a": tables[1]}).labels == ["b", "a"]
    assert compare(tables[0], tables[1], 3).run == compare(tables[:2], top=3).run
    frame = found.to_frame("scores")
    assert frame.score.tolist() == found.scores.flatten().tolist()


def test_training_steps(steps):
    found = compare(steps)
    assert found.labels == ["step0", "step200", "step1000"]
    assert found.summary()["without_scores"] == ["step0"]
    assert found.scores[0].isnan().all()
    assert (found.ends, found.heads[0], found.differences) == ((1, 2), COPY_HEAD, {})
    stored = minillm.load_result(steps[1]).to_frame("heads").set_index(["layer", "head"]).loc[COPY_HEAD]
    row = found.to_frame("scores").set_index(["source", "layer", "head"]).loc[2, *COPY_HEAD]
    assert row.tolist() == stored[["copy", "copy_low", "copy_high"]].tolist()

    by_query = compare(steps, score="query")
    assert by_query.summary()["without_scores"] == []
    assert by_query.scores[2, *COPY_HEAD] == pytest.approx(stored["query"])


def test_it_says_where_settings_differ(detect_planted, tmp_path):
    first, second = detect_planted(), detect_planted(max_length=40, scores=["query"])
    assert compare(first, first.save(tmp_path / "same")).differences == {}
    old = shutil.copytree(tmp_path / "same", tmp_path / "old")
    run = json.loads((old / "run.json").read_text())
    version = run.pop("method_version")
    (old / "run.json").write_text(json.dumps(run | {"dtype": "bfloat16"}))
    differences = compare(first, second, old, [COPY_HEAD]).differences
    assert differences["method_version"] == [version, version, 1, None]
    assert differences["dtype"] == ["float32", "float32", "bfloat16", None]
    assert differences["max_length"] == [32, 40, 32, None]
    assert differences["score"] == ["copy", "query", "copy", None]
    assert "score" not in compare(first, second, score="query").differences


@pytest.mark.parametrize(
    ("runs", "labels"),
    [
        ([{"model": "o/m", "revision": "step1"}, {"model": "o/m"}], ["step1", "main"]),
        ([{"model": "o/m", "revision": "v1"}, {"model": "runs/lora/", "base": "o/m"}], ["m@v1", "lora"]),
        ([{"model": "lora", "base": "o/a"}, {"model": "lora", "base": "o/b"}], ["lora on a", "lora on b"]),
        ([{"model": "a/checkpoint-5"}, {"model": "b/checkpoint-5"}], ["a/checkpoint-5", "b/checkpoint-5"]),
        ([{"model": "o/m"}, {"model": "o/m"}], ["1: m", "2: m"]),
    ],
)
def test_labels(runs, labels):
    assert labels_for([Side(None, None, run=run) for run in runs]) == labels


def test_only_a_series_is_put_in_order():
    assert step_order(["v2-step100", "v2-step20", "v2-step3"]) == [2, 1, 0]
    for labels in (["step9", "step1"], ["c", "b", "a"], ["m-2-9", "m-1-8", "m-1-7"], ["base", "step2", "step1"]):
        assert step_order(labels) == list(range(len(labels)))


def test_refusals(steps, tmp_path):
    other = compare(steps).save(tmp_path / "comparison")
    for call, message in [
        (lambda: compare(steps[1]), "needs two or more"),
        (lambda: compare(steps[:1]), "needs two or more"),
        (lambda: compare(steps, labels=["a", "b"]), "each of the 3 sources"),
        (lambda: compare(steps, labels=["a", "a", "b"]), "a name of its own"),
        (lambda: compare(steps, score="cpy"), "no `score` 'cpy': choose from copy"),
        (lambda: compare(steps, top=0), "`top` must be from 1"),
        (lambda: compare(steps, tpo=1), "did you mean `top`"),
        (lambda: compare(steps[0], steps[0]), "no trial passed in any"),
        (lambda: compare(steps[1], other), "a result of compare, not of detect"),
        (lambda: compare(steps[1], tmp_path), "holds no finished result"),
    ]:
        with pytest.raises(MinillmError, match=message):
            call()


@pytest.mark.parametrize(
    "sources",
    [
        [torch.zeros(2, 2), torch.zeros(2, 2)],
        [torch.rand(2, 3), torch.rand(5, 4) - 0.5, [(0, 1)]],
        [torch.rand(2, 3) - 0.5 for _ in range(45)],
    ],
    ids=["flat", "other shapes", "many"],
)
def test_any_comparison_has_a_report(sources, tmp_path):
    found = compare(sources)
    figures = {path.stem for path in found.save(tmp_path).glob("*.svg")}
    assert ("moves" in figures, "change" in figures) == (bool(found.heads), found.scores is not None)


def test_the_command_and_its_page(steps, command, tmp_path, capsys, detect_planted, browser):
    longer = detect_planted(max_length=40).save(tmp_path / "longer")
    labels = ["=none", "<b>a, b</b>", "c\x1b[2J", "_d"]
    flags = [flag for label in labels for flag in ("--label", label)]
    assert command("compare", *steps, longer, *flags, "--out", "out") == 0
    printed = capsys.readouterr().out
    assert "No trial passed in =none" in printed
    assert "max_length: 32 in =none, <b>a, b</b>, c\\x1b[2J; 40 in _d" in printed
    assert not any("=none" in path.read_text() for path in (tmp_path / "out").glob("*.csv"))
    browser.get((tmp_path / "out/report.html").as_uri())
    assert "<b>a, b</b> against _d" in browser.find_element("tag name", "main").text
    assert browser.execute_script("return [...document.images].map((image) => image.naturalWidth > 0)") == [True] * 4
    assert "needs two or more" in command("compare", longer)
