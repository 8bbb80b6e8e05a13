import json

import pytest

from minillm import MinillmError
from minillm.analysis.retrieval import Needle, read_needles

ROWS = [
    {"needle": 'Zoë said "yes", twice.', "question": "How often?", "real_needle": "twice"},
    {"needle": "It costs 12.50 now.", "question": "How much?", "real_needle": "12.50"},
]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)
TABLE = '"Zoë said ""yes"", twice."|How often?|twice\nIt costs 12.50 now.|How much?|12.50\n'
HEADER = "needle,question,real_needle\n"


def read(tmp_path, text, name="needles"):
    (tmp_path / name).write_bytes(text.encode())
    return read_needles(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        f"{FIRST}\n{SECOND}",
        f"\ufeff\r\n{FIRST}\r\n\r\n{SECOND}\r\n",
        f"{FIRST}\n{SECOND}".replace('"12.50"', "12.50").replace("real_needle", "Real Needle"),
        f"{FIRST}\n{SECOND}".replace("ë", "e\u0308").replace(" said", "\\n said"),
        json.dumps(ROWS, indent=2),
        HEADER + TABLE.replace("|", ","),
        "\ufeffMy needles;;\r\n\r\nNeedle; QUESTION ;Real needle;;\r\n;;\r\n" + TABLE.replace("|", ";"),
        "needle\tquestion\treal_needle\tnote\n" + TABLE.replace("|", "\t"),
    ],
    ids=["lines", "Windows", "number and header case", "accents and breaks", "array", "CSV", "spreadsheet", "tabs"],
)
def test_every_way_of_saving_gives_the_same_needles(tmp_path, text):
    assert read(tmp_path, text) == tuple(Needle(*row.values()) for row in ROWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", " holds no records"),
        (HEADER, " holds no records"),
        ("needle,question\na,b", " is not JSON, and as a table it has no column real_needle"),
        (HEADER + '"It is red,What?,red\nIt is tall,What?,tall', ", line 2: not valid CSV"),
        (f"{FIRST}\n\n{SECOND[:20]}", ", line 3: not valid JSON"),
        (f"[{FIRST},\n{SECOND}", ", line 2: not valid JSON"),
        (f"[{FIRST},\n7]", ", line 2: expected a JSON object"),
        (f'[\n{FIRST},\n{{"needle": "a"}}]', ", line 3: question is missing"),
        (FIRST.replace('"twice"', '["twice"]'), ", line 1: real_needle must be text"),
        (FIRST.replace("{", '{"needle": "other", '), ", line 1: 'needle' is given twice"),
        (f"{FIRST}\n{FIRST}", ", line 2: the same needle as on line 1"),
        (HEADER + "It is red, I think,What?,red", ", line 2: more cells than the header"),
        (HEADER + '"It is\nred",What?,red\nIt is red,What?,', ", line 4: real_needle has no words"),
        (HEADER + "It is a hundred,What?,red", ", line 2: .* not 0 times"),
        (HEADER + "It is red and red,What?,red", ", line 2: .* not 2 times"),
        (HEADER + "It is red,Is it red?,red", ", line 2: .* given away by the question"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, text, message):
    with pytest.raises(MinillmError, match=f"needles{message}"):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "given", "answer"),
    [
        ("Bo is shunned because he hums.", "Because he hums.", "because he hums."),
        ("Red is the red one.", "red", "red"),
        ("กุญแจซ่อนอยู่ใต้กาน้ำชาสีฟ้าหลังบ้าน", "กาน้ำชาสีฟ้า", "กาน้ำชาสีฟ้า"),
    ],
    ids=["another case", "the same case first", "Thai"],
)
def test_the_answer_is_spelled_as_in_its_needle(text, given, answer):
    needle = Needle(text, "What?", given)
    assert needle.answer == answer
    assert needle.answer_start == text.index(answer)
