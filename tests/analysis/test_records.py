import csv
import gzip
import json

import pytest

from minillm import MinillmError
from minillm.analysis.records import read_records

ITEM = {
    "id": 7,
    "score": "0.50",
    "answers": ["it's", 1984],
    "ctxs": [{"Title": "A", "isgold": True, "ranks": [1, 2.5]}, {"Title": None, "isgold": False, "ranks": []}],
    "rewrite": {"Target New": {"str": "Rome"}},
}
LINE = json.dumps(ITEM).encode()


def read(path, content):
    path.write_bytes(content)
    (record,) = read_records(path, ["id"])
    return record


def as_table(path, spell):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([ITEM, [each if isinstance(each, str) else spell(each) for each in ITEM.values()]])
    return path.read_bytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lambda path: LINE),
        ("a.jsonl.gz", lambda path: gzip.compress(b"\xef\xbb\xbf" + LINE + b"\r\n")),
        ("unpacked.jsonl.gz", lambda path: LINE),
        ("json cells.csv", lambda path: as_table(path, json.dumps)),
        ("pandas cells.csv.gz", lambda path: gzip.compress(as_table(path, repr))),
    ],
)
def test_typed_values_are_the_same_in_every_format(tmp_path, name, content):
    record = read(tmp_path / name, content(tmp_path / name))
    assert (record.integer("id"), record.text("id"), record.number("score")) == (7, "7", 0.5)
    assert (record.texts("answers"), record.texts("score")) == (["it's", "1984"], ["0.50"])
    documents = [(each.has("title"), each.flag("isgold"), each.texts("ranks")) for each in record.records("ctxs")]
    assert documents == [(True, True, ["1", "2.5"]), (False, False, [])]
    assert record.record("rewrite").record("target_new").text("str") == "Rome"


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda record: record.records("ctxs")[1].text("title"), r"ctxs\[1\].title is missing"),
        (lambda record: record.integer("score"), "score must be a whole number"),
        (lambda record: record.pairs("answers"), r"answers\[0\] must be a pair"),
        (lambda record: record.records("ctxs")[0].number("isgold"), r"ctxs\[0\].isgold must be a number"),
        (lambda record: record.flag("id"), "id must be true or false"),
        (lambda record: record.record("ctxs"), "ctxs must be a JSON object"),
        (lambda record: record.texts("ctxs"), r"ctxs\[0\] must be text"),
    ],
)
def test_a_wrong_value_is_named_with_its_place(tmp_path, ask, message):
    with pytest.raises(MinillmError, match=f"a.jsonl, line 2: {message}"):
        ask(read(tmp_path / "a.jsonl", b"\n" + LINE))


def test_a_cut_gzip_file_is_refused_and_a_huge_one_is_not_unpacked(tmp_path, monkeypatch):
    with pytest.raises(MinillmError, match="cut short or damaged"):
        read(tmp_path / "a.gz", gzip.compress(LINE)[:-12])
    monkeypatch.setattr("minillm.analysis.records.MAX_FILE_SIZE", 5000)
    with pytest.raises(MinillmError, match="over the limit"):
        read(tmp_path / "a.gz", gzip.compress(b" " * 10**6)[:-12])
