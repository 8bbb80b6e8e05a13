import gzip
import json
import random
from collections import Counter

import pytest
import torch

import minillm
from minillm import MinillmError, Watch
from minillm.analysis import position
from minillm.analysis.answers import holds_answer
from minillm.analysis.options.position import StudyOptions
from minillm.analysis.position import METHODS, TASKS
from minillm.analysis.position.methods import Experiment
from minillm.analysis.position.probes import next_word_accuracy
from minillm.analysis.position.prompts import write
from minillm.analysis.position.relevance import calibrate
from minillm.analysis.position.studying import build_items
from minillm.analysis.position.task import Case, Item, Style, Task, placed
from minillm.analysis.position.tasks.qa import case_of
from minillm.analysis.questions import Document
from minillm.analysis.retrieval import HeadScores
from minillm.analysis.sweep import Sweep
from minillm.analysis.words import sentences
from minillm.decoding import passes
from tests.analysis.planted import COPY_HEAD
from tests.tiny import write_checkpoint

HEADS = HeadScores({COPY_HEAD: 1.0}, frozenset())
PASSAGES = ["Ada is in Oslo.", "Bo has a red hat, and a dog.", "Cy sings."]


@pytest.fixture
def codes(monkeypatch):
    """A task that the planted model can do: say what follows the # in the one document that has it."""

    def items(source):
        rng, style = random.Random(0), Style(lambda number, document: document.text, "#", 6)
        filler = [Document("".join(rng.choices("abcdefgh", k=19))) for _ in range(8)]
        codes = ["".join(rng.sample("BFZKMWYH2378", 4)) for _ in range(12)]
        return [
            Item(code, [code], placed(Case("read", filler, "code?", style), Document(f"#{code}."), 3)) for code in codes
        ]

    monkeypatch.setitem(TASKS, "codes", Task("Codes", items, lambda item, reply: {"right": item.answers[0] in reply}))


def test_a_position_blind_model_shows_no_effect_and_a_planted_dip_is_found(planted, codes):
    model, tokenizer = minillm.load(planted)
    blind = position.study(model, tokenizer, task="codes", heads=HEADS)
    assert (blind.positions, blind.verdict(), blind.gap()) == ([0, 4, 8], "no effect detected", 0)
    assert blind.table("plain").mean() == 100
    assert blind.attention.retrieval_gold.min() > 0.99

    def blind_spot(_, inputs):
        x, current = inputs
        positions = current.batch.inputs[x.device].positions
        return x * ((positions < 60) | (positions > 130))[:, None], current

    model.layers[1].attn.register_forward_pre_hook(blind_spot)
    dipped = position.study(model, tokenizer, task="codes", heads=HEADS, methods=["parallel"])
    assert (dipped.verdict(), dipped.table("plain").mean(0).tolist()) == ("a dip in the middle", [100, 0, 100])
    assert dipped.attention.retrieval_gold[:, 1].max() < 0.2
    assert (dipped.gap("parallel"), dipped.change("parallel").low > 0) == (0, True)


def test_a_difference_within_noise_is_no_effect_and_a_slope_is_no_dip(planted, codes):
    study = position.study(*minillm.load(planted), task="codes", heads=HEADS)
    for item, place in [(0, 1), (1, 1), (2, 0)]:
        study.replies["plain"][item][place].measures["right"] = False
    assert study.dip().mean > 0
    assert study.verdict() == "no effect detected"
    for pattern, verdict in [((1, 0, 0), "better at the start"), ((0, 0.5, 1), "better at the end")]:
        for own in study.replies["plain"]:
            for reply, right in zip(own, pattern, strict=True):
                reply.measures["right"] = right
        assert study.verdict() == verdict


def test_calibration_is_attention_less_a_dummys_and_shares_its_prefixes(talker, monkeypatch):
    model, tokenizer = minillm.load(talker)
    prompt, fed, chunks = (
        write(tokenizer, case_of("Who?", list(map(Document, PASSAGES))), question_first=True),
        [],
        passes.pack,
    )
    monkeypatch.setattr(
        passes, "pack", lambda model, feeds: chunks(model, [fed.append(each) or each for each in feeds])
    )
    (found,) = calibrate(model, tokenizer, [prompt], Sweep())

    def means(ids):
        mass = minillm.observe(model, ids, Watch(spans=dict(enumerate(prompt.spans)))).mass
        return torch.stack([mass[index][-1].mean() / len(span) for index, span in enumerate(prompt.spans)])

    n_tokens = sum(len(feed.ids) for feed in fed)
    assert n_tokens <= len(prompt.ids) + sum(len(prompt.ids) - span.start for span in prompt.spans)
    torch.testing.assert_close(found.attention, means(prompt.ids))
    for index, span in enumerate(prompt.spans):
        dummy = tokenizer.encode(f"Document [{index + 1}](Title: Notes) The afternoon went by as")[: len(span) - 1]
        torch.testing.assert_close(
            found.bias[index], means(prompt.ids[: span.start] + dummy + prompt.ids[span.stop - 1 :])[index]
        )


def test_every_remedy_serves_a_users_own_documents(talker, planted):
    loaded = minillm.load(talker)
    replies = {
        method: position.answer(*loaded, "Who?", PASSAGES, method, heads=HeadScores({(1, 1): 1}, frozenset()))
        for method in METHODS
    }
    assert len(set(replies.values())) >= 5
    assert position.answer(*loaded, "Who?", PASSAGES[::-1], "parallel") == replies["parallel"]
    assert position.answer(*loaded, "Who?", PASSAGES[::-1], "restart") != replies["restart"]
    assert position.rank(*minillm.load(planted), "#BFZ", ["abc", "#BFZK7", "@MW38"], heads=HEADS)[0][0] == 1


@pytest.mark.parametrize("task", TASKS)
def test_generated_items_differ_only_in_where_the_gold_is(tokenizer, task):
    items, skipped, _ = build_items(tokenizer, 1500, StudyOptions(task=task, seed=3))
    assert (items, skipped) == (build_items(tokenizer, 1500, StudyOptions(task=task, seed=3))[0], {})
    assert items != build_items(tokenizer, 1500, StudyOptions(task=task))[0]
    for item in items:
        first, *others = item.cases.values()
        assert all(sorted(case.documents) == sorted(first.documents) and case.gold != first.gold for case in others[:2])
        for case in item.cases.values():
            prompt = write(tokenizer, case)
            texts = [tokenizer.decode(prompt.ids[span.start : span.stop]) for span in prompt.spans]
            assert all(document.text in text for document, text in zip(case.documents, texts, strict=True))
            if task == "flenqa":
                assert all(fact in texts[index] for fact, index in zip(item.key_facts, case.gold, strict=True))
                assert abs(sum(map(len, prompt.spans)) - item.groups["length"]) < 250
            else:
                assert [index for index, text in enumerate(texts) if holds_answer(text, item.answers)] == case.gold
    if task == "flenqa":
        assert set(Counter((*item.groups.values(), *item.answers) for item in items).values()) == {1}


@pytest.mark.parametrize(
    ("task", "reply", "right"),
    [
        ("flenqa", "That is not true.", False),
        ("flenqa", "False? No: TRUE!", True),
        ("flenqa", "untrue", False),
        ("flenqa", "Answer only True or False.", False),
        ("flenqa", "True. I was to say True or False.", True),
        ("kv", '\n"true"', True),
        ("kv", "{\ntrue", False),
    ],
)
def test_judging(task, reply, right):
    assert TASKS[task].judge(Item("", ["True"], {}, groups={"prompt": "direct"}), reply)["right"] is right


@pytest.mark.parametrize("numbered", [True, False])
def test_a_reply_that_echoes_the_documents_is_right_at_no_position(tokenizer, numbered):
    """By the published score it is right with the gold first, which reads as a primacy effect."""
    items, *_ = build_items(tokenizer, 4000, StudyOptions(items=10, documents=4, positions=3))
    judge = TASKS["qa"].judge
    for item in items:
        for at, case in item.cases.items():
            shown = [case.style.document(n if numbered else None, x) for n, x in enumerate(case.documents, 1)]
            for echo in (shown[0], " ".join(shown), case.documents[0].text):
                assert not judge(item, echo)["right"]
            assert judge(item, shown[0])["substring"] or at > 0
        (gold,) = item.baselines["gold only"].documents
        quote = next(each for each in sentences(gold.text) if each.startswith("The") and f"{gold.title} was" in each)
        assert all(judge(item, reply)["right"] for reply in (quote, f"Document [2] says: {quote}", item.answers[0]))


def test_a_value_must_be_whole_and_not_one_of_a_copied_list(tokenizer):
    (item, _), *_ = build_items(tokenizer, 600, StudyOptions(task="kv", items=2, documents=3))
    case = item.cases[0]
    gold, other, _ = (case.style.document(None, pair) for pair in case.documents)
    verdicts = [TASKS["kv"].judge(item, x) for x in (gold, f"{gold},{other}", f"{item.answers[0]}0")]
    assert [(each["right"], each["substring"]) for each in verdicts] == [(True, True), (False, True), (False, True)]


@pytest.mark.parametrize(
    ("task", "context_limit", "message", "most_built"),
    [
        ("kv", 1500, r"context of 1,500 tokens, and the shortest that does not has [\d,]+ tokens", 20),
        ("qa", 10**6, r"would have [\d,]+ tokens or more, and the limit is 400,000,000", 1),
        ("kv", 10**6, r"would have [\d,]+ tokens or more", 1),
    ],
)
def test_a_study_that_is_too_large_is_refused_before_it_is_built(
    talker, monkeypatch, task, context_limit, message, most_built
):
    tokenizer, built = minillm.load_tokenizer(talker), []
    monkeypatch.setattr(f"minillm.analysis.position.tasks.{task}.placed", lambda *x: built.append(1) or placed(*x))
    with pytest.raises(MinillmError, match=message):
        build_items(tokenizer, context_limit, StudyOptions(task=task, items=1000, documents=300, positions=100))
    assert len(built) == most_built


@pytest.mark.parametrize("call", [position.answer, position.rank])
def test_documents_that_are_too_long_are_refused_before_any_work(talker, call):
    loaded, stages = minillm.load(talker), []
    for n_words, length in [(500, r"2,\d+ tokens"), (100_000, "500,004 characters")]:
        with pytest.raises(MinillmError, match=f"{length}.* {loaded[0].config.context_limit:,}"):
            call(*loaded, "Who?", ["long " * n_words], progress=lambda *stage: stages.append(stage))
    assert not stages


def test_a_thai_study_has_near_distractors_and_room_for_its_answers(tokenizer, tmp_path):
    rows = [
        "ใครสร้างสะพานข้ามแม่น้ำ,สมชายใจดีมีสุข,สมชายใจดีมีสุขสร้างสะพานข้ามแม่น้ำ",
        "วันนี้ฝนตกที่ไหน,ลำปาง,วันนี้ฝนตกที่ลำปาง",
        "ใครไปตลาด,มานี,มานีกับสมชายใจดีมีสุขไปตลาดข้างสะพานข้ามแม่น้ำ",
        "อะไรพัง,เรือ,เรือพังใต้สะพานข้ามแม่น้ำ",
        "ใครสร้างบ้าน,ปิติ,ปิติสร้างบ้าน",
    ]
    (tmp_path / "thai.csv").write_text("\n".join(["question,answer,passage", *rows]))
    (item, *_), *_ = build_items(tokenizer, 2000, StudyOptions(data=tmp_path / "thai.csv", documents=3))
    assert [each.text[:4] for each in item.cases[0].documents] == ["สมชา", "เรือ", "ปิติ"]
    assert item.cases[0].style.max_tokens > len(tokenizer.encode(item.answers[0])) > 40
    assert TASKS["qa"].judge(item, "ผู้สร้างคือสมชายใจดีมีสุขครับ")["right"]


def test_next_word_accuracy_takes_characters_where_there_are_no_spaces(talker):
    model, tokenizer = minillm.load(talker)
    case = case_of("", [Document("这座磨坊很老了。它是王大山建造的。")])
    item = Item("0", ["True"], {"middle": case}, groups={"length": 250, "padding": "books"})
    totals = set()
    experiment = Experiment(model, tokenizer, [], None, None, Sweep(lambda stage, done, total: totals.add(total)))
    assert (list(next_word_accuracy(experiment, [item], 0)), totals) == ([250], {8})


def test_the_papers_files_load_and_what_is_left_out_is_counted(tokenizer, tmp_path):
    def items_of(task, records, **options):
        (path := tmp_path / "data.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
        return build_items(tokenizer, 600, StudyOptions(task=task, data=path, **options))

    def question(answer, text):
        contexts = [{"title": "T", "text": f"other {i}", "isgold": False} for i in range(4)]
        return {"question": "q", "answers": [answer], "ctxs": [*contexts, {"title": "G", "text": text, "isgold": True}]}

    items, skipped, _ = items_of(
        "qa", [question("x", "x"), question("*", "*"), question("y", "y " * 900), question("z", "z")]
    )
    assert skipped == {"no usable answer": 1, "too long for the model": 1}
    assert [each.text for each in items[1].cases[2].documents] == ["other 0", "other 1", "z", "other 2", "other 3"]

    items, *_ = items_of("kv", [{"ordered_kv_records": [[f"k{i}", f"v{i}"] for i in range(20)], "key": "k3"}] * 2)
    assert (list(items[0].cases), items[0].answers) == ([0, 4, 9, 14, 19], ["v3"])

    shared = {
        "dataset": "PIR",
        "label": "True",
        "facts": ["A b.", "C d."],
        "assertion/question": "So?",
        "ctx_size": 250,
        "padding_type": "books",
    }
    texts = {"first": "A b. C d. Pad.\nMore.", "middle": "Pad. A b. C d.\nMore.", "last": "Pad.\nMore. A b. C d."}
    items, *_ = items_of(
        "flenqa", [shared | {"sample_id": 7, "dispersion": at, "mixin": text} for at, text in texts.items()]
    )
    assert [case.gold for case in items[0].cases.values()] == [[0, 1], [1, 2], [2, 3]]
    with pytest.raises(MinillmError, match=r"context of 600 tokens, and the shortest that does not has 1,0\d\d tokens"):
        items_of("qa", [question("y", "y " * 900)] * 2)


@pytest.mark.parametrize(
    "flags",
    [
        ["--task", "kv", "--documents", 4],
        ["--task", "qa", "--documents", 3, "--method", "all"],
        ["--task", "flenqa", "--length", 100],
    ],
    ids=["kv", "qa", "flenqa"],
)
def test_the_command(command, tmp_path, flags):
    folder = write_checkpoint(tmp_path / "model", tokenizer=True)
    if "flenqa" in flags:  # as a base model, which gets to choose between the two verdicts
        (folder / "tokenizer_config.json").write_text("{}")
    (tmp_path / "heads.json").write_text('[["1-1", 0.5]]')
    assert command("position", "--model", folder, *flags, "--heads", "heads.json", "--items", 2, "--out", "out") == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert len(summary["positions"]) == len(summary["accuracy"]) >= 3
    assert list(summary["methods"]) == list(METHODS)[1:] * ("all" in flags)
    trials = [json.loads(line) for line in (tmp_path / "out/trials.jsonl").read_text().splitlines()]
    assert {trial["reply"] for trial in trials if trial.get("prompt") == "direct"} <= {"True", "False"}


@pytest.mark.parametrize("kind", ["in2", "pam"])
def test_training_data(command, talker, tmp_path, kind):
    rows = [
        f"what is {i}?,word{i:02}x,Item {i // 2} says word{i // 2 * 2:02}x and word{i // 2 * 2 + 1:02}x."
        + " Filler." * 3
        for i in range(80)
    ]
    (tmp_path / "data.csv").write_text("\n".join(["question,answer,passage", *rows, "star?,*,A star."]))
    flags = ["--data", "data.csv", "--format", kind, "--min-length", 100, "--max-length", 300, "--test-share", 0.25]
    assert command("dataset", "--model", talker, *flags, "--out", "out") == 0
    train, test = ([json.loads(line) for line in (tmp_path / f"out/{name}.jsonl").open()] for name in ("train", "test"))
    assert (len(train), len(test), json.loads((tmp_path / "out/summary.json").read_text())["skipped"]) == (60, 20, 1)
    seen = [
        {word for each in split for word in each["messages"][0]["content"].split() if "word" in word}
        for split in (train, test)
    ]
    assert not seen[0] & seen[1]
    assert len({tuple(each["key_positions"]) for each in train}) > 3
    for example in train:
        request, reply = (message["content"] for message in example["messages"])
        parts = request.split("\n\n")[:-1] if kind == "in2" else request.split("\n\n")[1].split("\n")
        assert [index for index, part in enumerate(parts) if reply.split()[-1] in part] == example["key_positions"]
        if kind == "pam" and example["key_positions"]:
            assert reply.splitlines()[1] == f"Relevant documents: [{example['key_positions'][0] + 1}]"
