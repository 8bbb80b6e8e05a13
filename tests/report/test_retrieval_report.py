from html.parser import HTMLParser

import pytest
import torch
from matplotlib.figure import Figure

from minillm import MinillmError
from minillm.analysis.retrieval import Detection, Needle, Outcome, Plan, Settings, Trial
from minillm.analysis.retrieval.grids import lattice, percent
from minillm.report.retrieval import accuracy_tiles, draw_heads, save

MARKUP = '<script src="http://example.invalid/x"></script> {{ 7 * 7 }} $\\bad$'
NEEDLE = Needle(f"It is {MARKUP} here.", "What <b>is</b> it?", MARKUP)


def detection_of(cells, passes):
    scores = torch.zeros(3, 2, dtype=torch.float64)
    scores[2, 1] = 0.5
    outcomes = []
    for cell in cells:
        where = {"length": cell.length, "depth": cell.depth, "achieved_depth": cell.depth}
        trial = Trial(needle=NEEDLE, reply_start=MARKUP, prompt_ids=[1], span=range(1), **where)
        reply = {"reply_ids": [1], "reply": MARKUP, "recall": 0, "distinctive_recall": 0}
        outcomes.append(Outcome(trial=trial, passed=passes(cell), scores=scores, **reply))
    made_from = {"settings": Settings(haystack="<i>.txt"), "needles": (NEEDLE,), "haystack_text": "", "template": {}}
    plan = Plan(trials=[outcome.trial for outcome in outcomes], max_length=512, **made_from)
    model = {"model": MARKUP, "model_fingerprint": "abc", "dtype": "float32", "device": "cpu"}
    run = {"command": "detect", "settings": plan.describe(), "template": {"prompt": MARKUP}, **model}
    return Detection(run, plan, outcomes)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_lattice_tiles_fill_each_column_and_sit_at_the_needles_depth():
    tiles = list(accuracy_tiles(detection_of(lattice(512), lambda cell: cell.position < 32).outcomes))
    expected = [(32 * i, 100 * j / i, 100 * (j + 1) / i, 100 * (j == 0)) for i in range(1, 17) for j in range(i)]
    assert tiles == [pytest.approx(tile) for tile in expected]


def test_percent_tiles_form_rows():
    tiles = accuracy_tiles(detection_of(percent(500), lambda cell: cell.depth == 56).outcomes)
    assert [tile for tile in tiles if tile.accuracy] == [(length, 50, 61.5, 100) for length in range(25, 501, 25)]


def test_the_heat_map_has_layers_across_and_heads_down():
    axes = Figure().add_subplot()
    draw_heads(axes, detection_of(lattice(512), lambda cell: True))
    assert axes.collections[0].get_array().tolist() == [[0, 0, 0], [0, 0, 0.5]]
    assert [(text.get_text(), text.get_position()) for text in axes.texts] == [("1", (2, 1))]


def test_the_page_is_offline_and_shows_markup_as_text(tmp_path):
    page = Page(save(detection_of(lattice(512), lambda cell: cell.depth < 50), tmp_path) / "report.html")
    assert not page.tags & {"script", "link", "i"}
    assert [link.split(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 2
    assert NEEDLE.text in page.text
    assert NEEDLE.question in page.text
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")


def test_a_repeat_with_no_ranking_leaves_none_behind_and_another_run_is_refused(tmp_path):
    save(detection_of(lattice(512), lambda cell: True), tmp_path)
    failed = detection_of(lattice(512), lambda cell: False)
    assert "There is no ranking" in Page(save(failed, tmp_path) / "report.html").text
    assert not list(tmp_path.glob("head*"))
    failed.run["dtype"] = "bfloat16"
    with pytest.raises(MinillmError, match="another dtype"):
        save(failed, tmp_path)
