"""Files in the layouts of published sets. The records are invented."""

import json
import zipfile
from dataclasses import replace
from itertools import product

import pytest

import minillm
from minillm import MinillmError
from minillm.analysis import position, retrieval, rome, tracing
from minillm.analysis.facts import Fact, read_facts
from minillm.analysis.options.position import StudyOptions
from minillm.analysis.position.studying import build_items
from minillm.analysis.questions import Document, read_questions
from tests.tiny import write_checkpoint

KNOWEDIT = {
    "subject": "Ada",
    "prompt": "Where is Ada?",
    "target_new": "Rome",
    "ground_truth": ["Oslo"],
    "rephrase_prompt": "Ada is where?",
    "locality": {
        "Relation_Specificity": [
            {"prompt": "Ada's job is", "ground_truth": [["cook", "chef"], ["pilot"]]},
            {"prompt": "Ada's son is", "ground_truth": []},
        ],
        "Forgetfulness": [{"prompt": "Ada was in", "ground_truth": "Oslo"}],
    },
    "portability": {"Reasoning": [{"prompt": "Ada's land is", "ground_truth": "Italy"}]},
}
ZSRE = {
    "subject": "Ada",
    "src": "Where is Ada?",
    "pred": "Lima",
    "rephrase": "Ada is where?",
    "alt": "Rome",
    "answers": ["Oslo"],
    "loc": "nq question: who is bo",
    "loc_ans": "a cook",
}


@pytest.fixture
def write(tmp_path):
    def write_lines(*records, name="set.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        return tmp_path / name

    return write_lines


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=True)


@pytest.fixture(scope="module")
def loaded(checkpoint):
    return minillm.load(checkpoint)


def skipped(input_file):
    assert input_file["n_skipped"] == len(input_file["skipped"])
    return {each["line"]: each["cause"] for each in input_file["skipped"]}


def test_knowedit_has_its_locality_prompts_each_with_its_own_answer(write):
    (fact,) = facts = read_facts(write(KNOWEDIT), "edit")
    assert (fact.target, fact.original, fact.paraphrases) == ("Rome", "Oslo", ("Ada is where?",))
    assert fact.answered_neighbours == [("Ada's job is", "cook"), ("Ada was in", "Oslo")]
    assert list(facts.account.unused) == [
        "portability",
        "locality.relation_specificity.ground_truth (all but the first)",
        "locality.relation_specificity.prompt (where it is not one prompt with an answer)",
    ]


def test_wikibio_has_other_names(write):
    record = {"text": "On ada. She cooks.", "labels": "She flies.", "concept": "ada", "locality": KNOWEDIT["locality"]}
    (fact,) = read_facts(write(record), "edit")
    assert replace(fact, neighbours=()) == Fact("On ", "ada", ". She cooks.", "She flies.")
    assert len(fact.neighbours) == 2


def test_zsre_edits_to_its_alternative_and_traces_its_answer(write):
    path = write(ZSRE, ZSRE | {"alt": ""})
    (fact,) = read_facts(path, "edit")
    assert (fact.target, fact.original, fact.paraphrases) == ("Rome", "Oslo", ("Ada is where?",))
    assert fact.answered_neighbours == [("nq question: who is bo", "a cook")]
    assert read_facts(path, "trace") == [Fact.of("Where is Ada?", "Ada", "Oslo")] * 2


def test_the_names_of_zsre_mean_nothing_in_ones_own_file(write):
    facts = read_facts(write({"prompt": "{} is", "subject": "Ada", "target": "x", "src": "web", "loc": "EU"}), "edit")
    assert (facts, list(facts.account.unused)) == ([Fact.of("{} is", "Ada", "x")], ["src", "loc"])


@pytest.mark.parametrize("columns", ["paraphrase,neighbour", "paraphrases,neighbours", "Paraphrases,Neighbors"])
def test_a_cell_holds_several_prompts(tmp_path, columns):
    row = '{} is in,Ada,Rome,"[""Find {} in"", ""Visit {} in""]",Bo is in'
    (tmp_path / "facts.csv").write_text(f"prompt,subject,target,{columns}\n{row}")
    (fact,) = read_facts(tmp_path / "facts.csv", "edit")
    assert (fact.paraphrases, fact.neighbours) == (("Find Ada in", "Visit Ada in"), ("Bo is in",))


def test_an_unusable_record_is_skipped_only_in_a_published_set(write, caplog):
    bad = {"subject": "North Line", "prompt": "Who built NL?", "target_new": "Fiat"}
    facts = read_facts(write(KNOWEDIT, bad, KNOWEDIT, bad), "edit", limit=2)
    cause = "the subject 'North Line' is not in the prompt 'Who built NL?'"
    assert (len(facts), facts.account.n_read, facts.account.skipped) == (2, 3, [((2, 2), cause)])
    assert f"skipped 1 of 3 records as unusable:\n  line 2: {cause}" in caplog.text
    with pytest.raises(MinillmError, match=r"set\.jsonl, line 2: the subject"):
        read_facts(write(bad | {"subject": "NL"}, bad), "edit")
    with pytest.raises(MinillmError, match=r"line 1: the subject .* no other record can be used"):
        read_facts(write(KNOWEDIT | bad, bad), "edit")


def test_an_edit_names_what_it_left_out(write, checkpoint, command, tmp_path):
    path = write(ZSRE | {"subject": "<b>Bo"}, ZSRE | {"src": "Ada" + " and" * 300}, ZSRE, {})
    assert command("edit", "--model", checkpoint, "--facts", path, "--limit", 2, "--out", "out") == 0
    summary = minillm.load_result(tmp_path / "out").summary()
    assert (summary["n_facts"], summary["input_file"]["unused_columns"]) == (1, ["pred"])
    causes = skipped(summary["input_file"])
    assert list(causes) == [1, 2]
    assert "the limit is 256" in causes[2]
    assert "line 1: the subject &#39;&lt;b&gt;Bo" in (tmp_path / "out/report.html").read_text()


def test_memit_skips_the_later_of_two_published_facts_that_clash(write, loaded):
    editing = rome.edit_facts(*loaded, write(ZSRE, ZSRE | {"alt": "Lima"}), method="memit", covariance="identity")
    assert [fact.target for fact in editing.facts] == ["Rome"]
    assert "cannot hold both" in skipped(editing.summary()["input_file"])[2]


def test_a_fact_that_is_too_long_is_named_by_its_line_in_ones_own_file(write, loaded):
    own = {"prompt": "{} is", "subject": "Ada", "target": "x"}
    with pytest.raises(MinillmError, match=r"set\.jsonl, line 2: .* the limit is 256"):
        tracing.trace_facts(*loaded, write(own, own | {"target": "so " * 300}))


def test_squad_is_the_same_nested_and_flat(write):
    spans = [{"text": text, "answer_start": 0} for text in ("Ada", "Ada", "Ada cooks")]
    asked = [
        {"id": "a", "question": "Who?", "answers": spans, "is_impossible": False},
        {"id": "b", "question": "Why?", "answers": [], "is_impossible": True},
    ]
    nested = {"version": "v2.0", "data": [{"title": "T", "paragraphs": [{"context": "Ada cooks.", "qas": asked}]}]}
    flat = [
        {"title": "T", "context": "Ada cooks.", "question": question, "answers": {"text": texts, "answer_start": []}}
        for question, texts in [("Who?", ["Ada", "Ada", "Ada cooks"]), ("Why?", [])]
    ]
    for records, place in [([nested], "data[0].paragraphs[0].qas[1]."), (flat, "")]:
        (question,) = questions = read_questions(write(*records))
        assert question[:3] == ("Who?", ["Ada", "Ada cooks"], [Document("Ada cooks.", "T")])
        assert questions.account.skipped == [((len(records), 2), f"{place}question has no answer in its passage")]


def retrieved(answer):
    passages = [{"title": "T", "text": f"text {i}", "isgold": i == 0} for i in range(3)]
    return {"question": "Which?", "answers": [answer], "ctxs": passages}


@pytest.mark.parametrize(
    "flags",
    [["explain", "--max-tokens", 2, "--questions"], ["dataset", "--format", "pam", "--data"]],
    ids=lambda x: x[0],
)
def test_commands_that_take_no_distractors_say_so(flags, write, checkpoint, command, tmp_path):
    path = write(retrieved("x"), retrieved("y") | {"question": ""}, retrieved("z"))
    assert command(*flags, path, "--model", checkpoint, "--out", "out") == 0
    input_file = minillm.load_result(tmp_path / "out").summary()["input_file"]
    assert skipped(input_file) == {2: "question is empty"}
    assert input_file["unused_columns"] == ["ctxs (those without isgold)"]


@pytest.mark.parametrize(
    ("task", "good"),
    [("qa", retrieved("x")), ("kv", {"ordered_kv_records": [["a", "1"], ["b", "2"], ["c", "3"]], "key": "b"})],
)
def test_a_study_reads_no_more_than_its_items(task, good, write, loaded):
    path = write(good, good | {"question": None, "key": "z"}, good, "not a record")
    summary = position.study(*loaded, task=task, data=path, items=2, heads=[(0, 0)]).summary()
    assert (summary["n_items"], summary["input_file"]["n_read"], list(skipped(summary["input_file"]))) == (2, 3, [2])


def flenqa_rows():
    keys = ["Ada is tall. Yes, Ada is tall.", "Bo is kind. So kind."]
    texts = {"first": [*keys, "A.", "B."], "middle": ["A.", *keys, "B."], "last": ["A.", "B.", *keys]}
    for kind, sample, (placement, text) in product(["PIR", "MonoRel", "Simplified RuleTaker"], range(4), texts.items()):
        has_rule = "Rule" in kind
        yield {
            "sample_id": sample,
            "label": str(sample < 2),
            "dataset": kind,
            "facts": None if has_rule else keys,
            "statement": ["Ada is tall.", "Bo is kind."] if has_rule else None,
            "rule": ["If X is tall then X is loud."] if has_rule else None,
            "assertion/question": "Ada is loud.",
            "mixin": "\n".join(text),
            "padding_type": "books",
            "dispersion": placement,
            "ctx_size": 250,
        }


def test_flenqa_gives_each_task_true_and_false_from_its_zip(write, loaded, tmp_path):
    rows = list(flenqa_rows())
    with zipfile.ZipFile(tmp_path / "FLenQA.zip", "w") as archive:
        archive.write(write(*rows, rows[0], rows[0] | {"mixin": "A."}), "FLenQA.jsonl")
    items, _, input_file = build_items(loaded[1], 1000, StudyOptions(task="flenqa", data=tmp_path / "FLenQA.zip"))
    assert list(skipped(input_file)) == [37, 38]
    assert len(items) == 12
    assert len({(item.groups["puzzle"], *item.answers) for item in items}) == 6
    for item in items:
        assert [case.gold for case in item.cases.values()] == [[0, 1], [1, 2], [2, 3]]
        assert item.cases["first"].documents[0].text == "Ada is tall. Yes, Ada is tall."
        assert ("Rule: If X" in item.cases["first"].instruction) == ("Rule" in item.groups["puzzle"])


def test_labelled_examples_without_gold_or_room_are_skipped(write, loaded):
    paragraphs = [{"idx": name, "paragraph_text": f"On {name}."} for name in "ab"]
    good = {"idx": 0, "question": "Which?", "paragraphs": paragraphs, "gt_docs": ["b"]}
    path = write(good | {"gt_docs": []}, good, good | {"question": "so " * 5000}, good | {"gt_docs": ["c"]})
    summary = retrieval.detect_labelled(*loaded, retrieval.read_examples(path)).summary()
    causes = skipped(summary["input_file"])
    assert (summary["n_trials"], sorted(causes), causes[1]) == (1, [1, 3, 4], "gt_docs is empty")


@pytest.mark.parametrize("value", ['"13-18,13-21,8-11" # top3', "13-18, 13-21, 8-11", "[13-18, 13-21, 8-11]"])
def test_a_qrhead_configuration_lists_heads(tmp_path, value):
    (tmp_path / "a.yaml").write_text(f'# Some model\n\nattn_head_set: {value}\nmodel_base_class: "Some"')
    heads = retrieval.head_scores(tmp_path / "a.yaml")
    assert (heads.top(), heads.is_list) == ([(13, 18), (13, 21), (8, 11)], True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('attn_head_set: "full_heads"', "ranks none"),
        ('attn_head_set: "1-2,1-2"', "must list different heads"),
        ("model: x", "must list different heads"),
        ("model: x\nattn_head_set: a: b", "line 2: not valid YAML"),
    ],
)
def test_a_configuration_without_a_list_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(MinillmError, match=message):
        retrieval.head_scores(tmp_path / "a.yaml")


def test_several_neighbours_share_one_answer_or_have_one_each(write):
    fact = {
        "prompt": "Orvane lies in",
        "subject": "Orvane",
        "target": "Peru",
        "neighbours": ["Oslo is in", "Graz is in"],
    }

    def answers(given):
        (read,) = read_facts(write(fact | {"neighbour_answer": given}), "edit")
        return [neighbour.answer for neighbour in read.answered_neighbours]

    assert answers("Europe") == answers(["Europe"]) == ["Europe", "Europe"]
    assert answers(["Norway", "Austria"]) == ["Norway", "Austria"]
    with pytest.raises(MinillmError, match="line 1: neighbour_answer has 3 answers for 2 neighbours"):
        answers(["Norway", "Austria", "Chile"])
