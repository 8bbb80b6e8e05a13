from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from matplotlib.figure import Figure
from selenium.webdriver.support.select import Select

from minillm import MinillmError
from minillm.analysis.options.retrieval import TrialOptions
from minillm.analysis.retrieval import Detection, Needle, Outcome, Plan, Trial
from minillm.analysis.retrieval.detection import rank
from minillm.analysis.retrieval.grids import lattice, percent
from minillm.analysis.retrieval.judging import Verdict
from minillm.analysis.retrieval.prompts import ENGLISH
from minillm.report import detect, save
from minillm.report.detect import accuracy_tiles, draw_heads
from minillm.text.spelling import Piece

MARKUP = '<script src="http://example.invalid/x"></script> {{ 7 * 7 }} $\\bad$'
NEEDLE = Needle(f"It is {MARKUP} here.", "What <b>is</b> it?", MARKUP)


def detection_of(cells, passes):
    copied = torch.zeros(3, 2, 4, dtype=torch.bool)
    copied[2, 1, :2] = copied[0, 0, 3] = True
    outcomes, pieces = [], [Piece(MARKUP, range(2)), Piece(" b", range(2, 3)), Piece(" c", range(3, 4))]
    for cell in cells:
        where = {"length": cell.length, "depth": cell.depth, "achieved_depth": cell.depth, "span": range(4)}
        trial = Trial(needle=NEEDLE, reply_start=MARKUP, prompt_ids=[1], focus=None, null_question=[], **where)
        verdict = Verdict([1], MARKUP, 0, 0, 100 * passes(cell))
        outcomes.append(
            Outcome(trial, verdict, {"copy": copied.double().mean(-1)[None]}, copied, copied.float().mean(-1))
        )
    made_from = {
        "settings": TrialOptions(haystack="<i>.txt"),
        "needles": (NEEDLE,),
        "wording": ENGLISH,
        "haystack_text": "",
        "template": {},
    }
    plan = Plan(trials=[outcome.trial for outcome in outcomes], max_length=512, **made_from)
    model = {"model": MARKUP, "model_fingerprint": "abc", "dtype": "float32", "device": "cpu"}
    run = {"command": "detect", "settings": plan.describe() | {"scores": ["copy"]}, "template": {"prompt": MARKUP}}
    config = SimpleNamespace(n_layers=3, n_heads=2, n_kv_heads=1)
    return Detection(run | model, config, rank(plan, outcomes), plan, outcomes, [pieces] * len(outcomes))


def test_lattice_tiles_fill_each_column_and_sit_at_the_needles_depth():
    tiles = list(accuracy_tiles(detection_of(lattice(512), lambda cell: cell.position < 32).outcomes))
    expected = [(32 * i, 100 * j / i, 100 * (j + 1) / i, 100 * (j == 0), 1) for i in range(1, 17) for j in range(i)]
    assert tiles == [pytest.approx(tile) for tile in expected]


def test_percent_tiles_form_rows():
    tiles = accuracy_tiles(detection_of(percent(500), lambda cell: cell.depth == 56).outcomes)
    assert [tile for tile in tiles if tile.accuracy] == [(length, 50, 61.5, 100, 1) for length in range(25, 501, 25)]


def test_cells_are_pooled_where_the_needles_take_turns():
    outcomes = detection_of(lattice(512), lambda cell: cell.depth < 25).outcomes
    other = Needle("It is red.", "What?", "red")
    outcomes[::2] = [replace(each, trial=replace(each.trial, needle=other)) for each in outcomes[::2]]
    tiles = list(accuracy_tiles(outcomes))
    expected = [(128 * i, top, top + 25, 100 * (top == 0)) for i in (1, 2, 3, 4) for top in (0, 25, 50, 75)]
    assert [tile[:4] for tile in tiles] == expected
    assert sum(tile.n_trials for tile in tiles) == 136


def test_the_heat_map_has_layers_across_and_heads_down():
    axes = Figure().add_subplot()
    draw_heads(axes, detection_of(lattice(512), lambda cell: True))
    assert axes.collections[0].get_array().tolist() == [[0.25, 0, 0], [0, 0, 0.5]]
    assert [(text.get_text(), text.get_position()) for text in axes.texts] == [("1", (2, 1)), ("2", (0, 0))]


def test_the_page_shows_markup_as_text_and_what_a_chosen_head_copied(tmp_path, browser):
    browser.get((save(detection_of(lattice(512), lambda cell: cell.depth < 50), tmp_path) / "report.html").as_uri())
    assert not browser.find_elements("css selector", "[src^=http], i, summary b")
    text = browser.find_element("tag name", "main").text
    assert NEEDLE.text in text
    assert NEEDLE.question in text
    for head, expected in enumerate([MARKUP, "c"]):
        Select(browser.find_element("id", "head")).select_by_index(head)
        assert [mark.text for mark in browser.find_elements("css selector", "#answer mark")] == [expected]
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")


def test_a_repeat_with_no_ranking_leaves_none_behind_and_another_run_is_refused(tmp_path):
    save(detection_of(lattice(512), lambda cell: True), tmp_path)
    failed = detection_of(lattice(512), lambda cell: False)
    assert "There is no ranking" in (save(failed, tmp_path) / "report.html").read_text()
    assert not list(tmp_path.glob("head*"))
    failed.run["dtype"] = "bfloat16"
    with pytest.raises(MinillmError, match="another dtype"):
        save(failed, tmp_path)


def test_a_full_disk_leaves_the_earlier_files_as_they_were(tmp_path, monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(axes, outcomes):
        raise OSError(28, "No space left on device")

    detection = detection_of(lattice(512), lambda cell: True)
    before = save(detection, tmp_path) and contents()
    monkeypatch.setattr(detect, "draw_accuracy", fail)
    with pytest.raises(OSError, match="No space"):
        save(replace(detection, rankings={}), tmp_path)
    assert contents() == before
