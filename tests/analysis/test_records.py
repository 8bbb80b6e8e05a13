import csv
import gzip
import io
import json
import zipfile

import pytest

from minillm import MinillmError
from minillm.analysis.questions import read_questions
from minillm.analysis.records import Layout, Reader, read_prose

ITEM = {
    "id": 7,
    "score": "0.50",
    "answers": ["it's", 1984],
    "ctxs": [{"Title": "A", "isgold": True, "ranks": [1, 2.5]}, {"Title": None, "isgold": False, "ranks": []}],
    "rewrite": {"Target New": {"str": "Rome"}},
}
LINE = json.dumps(ITEM).encode()


def read(path, content, ask=lambda record: record):
    path.write_bytes(content)
    (record,) = Reader(path, Layout(["id"]), ask)
    return record


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def questions(folder, name, content, limit=None):
    """Each question of a file with its answers and the texts of its passages."""
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    found = read_questions(folder / name, limit)
    return [(each.text, each.answers, *(passage.text for passage in each.gold)) for each in found]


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
        ("a.zip", lambda path: zipped({"set/": "", "set/a.jsonl": LINE, "__MACOSX/set/._a.jsonl": "junk"})),
        ("powershell.jsonl", lambda path: LINE.decode().encode("utf-16")),
        ("json cells.csv", lambda path: as_table(path, json.dumps)),
        ("pandas cells.csv.gz", lambda path: gzip.compress(as_table(path, repr))),
    ],
)
def test_typed_values_are_the_same_in_every_format(tmp_path, name, content):
    record = read(tmp_path / name, content(tmp_path / name))
    assert (record.integer("id"), record.text("id"), record.text("score")) == (7, "7", "0.50")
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
        (lambda record: record.records("ctxs")[0].integer("isgold"), r"ctxs\[0\].isgold must be a whole number"),
        (lambda record: record.flag("id"), "id must be true or false"),
        (lambda record: record.record("ctxs"), "ctxs must be a JSON object"),
        (lambda record: record.texts("ctxs"), r"ctxs\[0\] must be text"),
    ],
)
def test_a_wrong_value_is_named_with_its_place(tmp_path, ask, message):
    with pytest.raises(MinillmError, match=f"a.jsonl, line 2: {message}"):
        read(tmp_path / "a.jsonl", b"\n" + LINE, ask)


def test_a_cut_gzip_file_is_refused_and_a_huge_one_is_not_unpacked(tmp_path, monkeypatch):
    with pytest.raises(MinillmError, match="cut short or damaged"):
        read(tmp_path / "a.gz", gzip.compress(LINE)[:-12])
    monkeypatch.setattr("minillm.analysis.records.text.MAX_FILE_SIZE", 5000)
    with pytest.raises(MinillmError, match="over the limit"):
        read(tmp_path / "a.gz", gzip.compress(b" " * 10**6)[:-12])


CSV = "question,answer\n"
TSV = "question\tanswer\tpassage\n"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("flag.jsonl", '{"question": "Is it?", "answer": true}', [("Is it?", ["True"])]),
        ("nan.jsonl", '{"question": "Q", "answer": "x", "passage": "p", "title": NaN}', [("Q", ["x"], "p")]),
        ("code.jsonl", '{"question": "Q", "answer": "[1, 2]"}', [("Q", ["[1, 2]"])]),
        ("spelt.jsonl", """{"question": "Q", "answers": "['a', 'b']"}""", [("Q", ["a", "b"])]),
        ("joined.jsonl", '\ufeff{"question": "Q", "answer": 1}\n' * 2, [("Q", ["1"])] * 2),
        ("title.csv", f"[Draft] questions\n{CSV}Q,x", [("Q", ["x"])]),
        ("title.txt", f"Question\n\n{CSV}Q,x", [("Q", ["x"])]),
        ("joined.csv", f"\ufeff{CSV}Q,x\n\ufeff{CSV.title()}R,y\n", [("Q", ["x"]), ("R", ["y"])]),
        (
            "numpy.csv",
            """question,answers\nQ,"['Oslo' ""St John's""\n 'a b']\"""",
            [("Q", ["Oslo", "St John's", "a b"])],
        ),
        ("pandas.csv", CSV + """Q,"['a', 'b c']\"""", [("Q", ["a", "b c"])]),
        ("one.csv", CSV + 'Q,[MASK]\nR,"[""[1, 2]""]"\nS,{}', [("Q", ["[MASK]"]), ("R", ["[1, 2]"]), ("S", ["{}"])]),
        (
            "plural.csv",
            'question,answer,passages\nQ,x,p\nR,y,"[""p"", ""q""]"',
            [("Q", ["x"], "p"), ("R", ["y"], "p", "q")],
        ),
        ("markdown.txt", "| question | answer |\n|---|:-:|\n| Q | x |", [("Q", ["x"])]),
        ("excel.txt", f"{TSV}Café?\tZoë\tIt’s\r\n".encode("utf-16"), [("Café?", ["Zoë"], "It’s")]),
        ("opens.tsv", f'{TSV}"Help" is by?\tx\t"p"', [('"Help" is by?', ["x"], '"p"')]),
        (
            "stray.tsv",
            f'{TSV}Q\tx\t"So\nR\ty\tp\nS\tz\t2"\n',
            [("Q", ["x"], '"So'), ("R", ["y"], "p"), ("S", ["z"], '2"')],
        ),
        ("quoted.tsv", f'{TSV}"""Help""\nis by?"\tx\t"a\n\tb"\n', [('"Help"\nis by?', ["x"], "a\n\tb")]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_files_as_people_save_them(tmp_path, name, content, expected):
    assert questions(tmp_path, name, content) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("windows.csv", (CSV + "Q,x\n" * 3000 + "Café?,x").encode("cp1252"), ", line 3002: .* 'Caf' .* as UTF-8"),
        ("half.jsonl", '\n{"question": "Hi \\ud83d", "answer": "x"}', r", line 2: question has '\\ud83d'.* as UTF-8"),
        ("half.txt", f"{CSV}Q,\ud83d!".encode("utf-16", "surrogatepass"), ", line 2: .* as UTF-8"),
        ("cut.txt", f"{CSV}Q,x".encode("utf-16")[:-1], " is cut short"),
        ("numbers.csv", CSV + 'Q,"[1, 2, 3]"', ", line 2: answer is .* one text or a list"),
        ("empty.csv", CSV + "Q,[]", ", line 2: answer is .* one text or a list"),
        ("bare.csv", 'question,answers\nQ,"[Oslo, Rome]"', ", line 2: answers is .* one text or a list"),
        ("cut.csv", "question,answers\nQ,['Oslo' ... 'Rome']", ", line 2: answers is .* one text or a list"),
        ("spelt.jsonl", """{"question": "Q", "answer": "['a']"}""", ", line 1: answer is .* one text or a list"),
        ("swapped.csv", f"{CSV}Q,x\nanswer,question\ny,R", ", line 3: a second header"),
        ("stray.tsv", f'{TSV}Q\tx\t"So\nR\ty\t2"\nS\tz', ", line 2: the quote .* takes in whole rows"),
        ("mixed.tsv", f'{TSV}"a ""b"""\tx\tp\n"Help" by?\ty\tp', ", line 3: not valid CSV"),
        (
            "own.jsonl",
            '{"question": "Q", "answer": "x"}\n{"question": " ", "answer": "x"}',
            ", line 2: question is empty",
        ),
        ("book.xlsx", zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}), " is not a text file: save"),
        ("data.parquet", b"PAR1\x15\x04\x00\x00", ", line 1: a NUL character.* Parquet"),
        ("one-line.json", '[{"question": "Q", "answer": 1}, {"answer": 2}]', ", line 1, record 2: question is missing"),
        ("twice.csv", "question,answer,passage,passage\nQ,x,,p", ", line 2: 'passage' is given twice"),
        ("short.csv", CSV + "Q", ", line 2: answer is missing"),
        ("blank.csv", "\n", " holds no records"),
        ("two.zip", zipped({"a.csv": CSV, "b.csv": CSV}), " holds 2 files"),
        ("cut.zip", zipped({"a.csv": CSV})[:-9], " is cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_what_could_be_misread_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(MinillmError, match=name + message):
        questions(tmp_path, name, content)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_a_spreadsheet_writes_comes_back_unchanged(tmp_path, delimiter, quoting):
    texts = ['"a"', '"a" b', 'a "b', "a\nb", "a\n\nb", "a\tb", "a,b;c|d", "{a}", "a\\"]
    rows = [(question, answer, passage) for question in texts for answer in texts for passage in texts]
    csv.writer(table := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([TSV.split(), *rows])
    assert questions(tmp_path, "a.txt", table.getvalue()) == [(q, [a], p) for q, a, p in rows]


@pytest.mark.parametrize(
    "content",
    [CSV + 'Q,x\n"R', '{"question": "Q", "answer": "x"}\n{"que', '[{"question": "Q", "answer": "x"}, {"question": 1}'],
)
def test_a_limit_stops_the_reading(tmp_path, content):
    assert questions(tmp_path, "a", content, limit=1) == [("Q", ["x"])]
    with pytest.raises(MinillmError, match="line"):
        questions(tmp_path, "a", content)


def test_a_column_is_named_if_any_of_its_values_is_not_used(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text(
        "question,answer,passage,context,Pasage\x1b,blank,\nQ,x,,c,,,\nR,y,p,c,p,,n"
    )
    assert read_questions(path, limit=1).account.summary()["unused_columns"] == []
    assert not caplog.text
    assert read_questions(path).account.summary()["unused_columns"] == ["context", "pasage", "column_7"]
    assert "a.csv: unused columns: context, pasage, column_7." in caplog.text


def test_prose_may_be_utf16_and_names_the_line_that_is_not_text(tmp_path):
    (path := tmp_path / "book.txt").write_text("One.\nTwo’s.", encoding="utf-16")
    assert "".join(read_prose(path)).strip() == "One.\nTwo’s."
    path.write_text("One.\nTwo’s.", encoding="cp1252")
    with pytest.raises(MinillmError, match=r"book\.txt, line 2: the text after 'Two' is not UTF-8"):
        list(read_prose(path))


def test_reading_a_table_leaves_the_csv_module_as_it_was(tmp_path):
    limit = csv.field_size_limit()
    assert questions(tmp_path, "long.csv", f"{CSV}{'a' * 200_000},x") == [("a" * 200_000, ["x"])]
    assert csv.field_size_limit() == limit < 200_000


def test_a_collection_that_pandas_saved_in_a_cell_is_never_one_text(tmp_path):
    def read(answers, context):
        (tmp_path / "saved.csv").write_text(f'question,answers,context\nQ,"{answers}","{context}"\n')
        (question,) = read_questions(tmp_path / "saved.csv")
        return question.answers, [passage.text for passage in question.gold]

    assert read("('Oslo', 'Bergen')", "['One.', 'Two.']") == (["Oslo", "Bergen"], ["One.", "Two."])
    assert read("('Til) Dawn", "['Tis so] he said.") == (["('Til) Dawn"], ["['Tis so] he said."])
    for cell in ("{'Oslo', 'Bergen'}", "array(['Oslo', 'Bergen'], dtype=object)"):
        with pytest.raises(MinillmError, match=r"line 2: answers is .* write it as a JSON list"):
            read(cell, "One.")
