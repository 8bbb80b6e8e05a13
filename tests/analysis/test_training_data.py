import json
import math
import random
import unicodedata
from collections import Counter

import pytest

import minillm
from minillm.analysis.position import search, write_training_data
from minillm.analysis.position.search import Passages
from minillm.analysis.position.sources import split_by_source
from minillm.analysis.questions import Document, Question
from minillm.analysis.words import words

OVERLAP = "The mill by the river was rebuilt after the great flood of year {}."
# From a number to two passages that must stay in one split.
TWINS = {
    "spaces": lambda n: [Document(f"Town {n} is old. It is."), Document(f"Town\xa0{n} is\nold.It  is.")],
    "case": lambda n: [Document(f"Town {n} is old."), Document(f"TOWN {n} is Old")],
    "forms": lambda n: [Document(unicodedata.normalize(form, f"Café {n}’s ﬁre")) for form in ("NFC", "NFKD")],
    "no spaces": lambda n: [Document(f"เมือง{n}เก่ามาก"), Document(f"เมือง {n} เก่า\u200bมาก")],
    "titles": lambda n: [Document(f"One {n}.", f"Old Town {n}"), Document(f"Two {n}.", f"old_town_{n}")],
    "overlap": lambda n: [Document(f"One {n}. {OVERLAP.format(n)}"), Document(f"{OVERLAP.format(n)} Two {n}.")],
}


@pytest.fixture
def examples(talker, tmp_path):
    def written(questions, **options):
        write_training_data(minillm.load_tokenizer(talker), questions, tmp_path, **options)
        files = (tmp_path / f"{name}.jsonl" for name in ("train", "test"))
        return [[json.loads(line) for line in file.read_text().splitlines()] for file in files]

    return written


def request(example):
    return example["messages"][0]["content"]


@pytest.mark.parametrize("twins", TWINS.values(), ids=TWINS)
def test_one_passage_in_two_spellings_stays_in_one_split(twins):
    questions = [Question("Which?", [str(n)], [passage]) for n in range(40) for passage in twins(n)]
    train, test = ({each.answers[0] for each in split} for split in split_by_source(questions, 0.25, 0))
    assert (len(train), len(test)) == (30, 10)


def test_a_footer_links_no_passages():
    questions = [Question("Which?", ["x"], [Document(f"Page {n}. {OVERLAP}")]) for n in range(40)]
    assert list(map(len, split_by_source(questions, 0.25, 0))) == [30, 10]


@pytest.mark.parametrize("kind", ["in2", "pam"])
def test_no_filler_is_of_the_other_split_or_a_twin_of_the_gold(examples, kind):
    passages = [Document(f"Town t{n}t is{space}old.") for n in range(20) for space in (" ", "  ")]
    questions = [Question(f"Is {n} old?", ["yes"], [passage], passages) for n, passage in enumerate(passages)]
    splits = examples(questions, format=kind, max_length=2000, test_share=0.25)
    towns = [[Counter(x for x in words(request(each)) if x[0] == x[-1] == "t") for each in own] for own in splits]
    assert [len(sum(own, Counter())) for own in towns] == [15, 5]
    assert {count for own in towns for each in own for count in each.values()} == {1}


@pytest.mark.parametrize(
    ("filler", "answer"), [("ที่นี่น้ำใส", "เชียงใหม่"), ("这里的水很清", "王大山先生"), ("lakeside ", "Anna Orrin ")]
)
def test_segments_cut_no_answer_no_word_and_no_mark_from_its_letter(examples, filler, answer):
    texts = [f"{'1' * n} {filler * 3}{answer}{filler * 12}" for n in range(1, 100, 3)]
    questions = [Question("Who?", [answer.strip()], [Document(text)]) for text in texts]
    questions.append(Question("What?", ["x"], [Document(filler * 60)]))
    train, _ = examples(questions, max_length=900, test_share=0, short_share=0)
    for example in train[:-1]:
        parts = request(example).split("\n\n")[:-1]
        assert example["kind"] == "fine-grained"
        assert [place for place, part in enumerate(parts) if answer.strip() in part] == example["key_positions"]
        assert not any(unicodedata.category(part[0]) == "Mn" for part in parts)
        assert not {word for part in parts for word in words(part) if word in "lakeside"} - {"lakeside"}


def corpus(size):
    rng = random.Random(0)

    def text(length):
        return " ".join(f"w{int(rng.paretovariate(0.5))}" for _ in range(length))

    return [Question(text(5), ["x"], [Document(f"p{n} {text(rng.randint(5, 30))}")]) for n in range(size)]


def test_the_nearest_passages_are_those_of_bm25():
    questions = corpus(60)
    passages = Passages(questions)
    counts = {passage: Counter(words(passage.text)) for passage in passages.all}
    mean_length = sum(own.total() for own in counts.values()) / 60

    def bm25(word, own):
        n_with = sum(word in other for other in counts.values())
        damping = 1.2 * (0.25 + 0.75 * own.total() / mean_length)
        return math.log(1 + (60 - n_with + 0.5) / (n_with + 0.5)) * own[word] * 2.2 / (own[word] + damping)

    for question in questions[:10]:
        scores = [sum(bm25(word, counts[x]) for word in set(words(question.text))) for x in passages.nearest(question)]
        assert (len(scores), scores) == (59, pytest.approx(sorted(scores, reverse=True)))


def test_a_search_costs_no_more_among_more_passages(monkeypatch):
    monkeypatch.setattr(search, "CANDIDATES_PER_WORD", 10)
    looked_at = []
    monkeypatch.setattr(search, "holds_answer", lambda *_: looked_at.append(1) or True)
    questions = corpus(4000)
    assert not list(Passages(questions).nearest(questions[0]))
    assert len(looked_at) <= 5 * 10 + search.PATIENCE


@pytest.mark.parametrize(("kind", "stage"), [("in2", "Segmenting"), ("pam", "Indexing")])
def test_every_stage_shows_its_progress(examples, kind, stage):
    seen = []
    examples(corpus(20), format=kind, max_length=300, test_share=0.25, progress=lambda *step: seen.append(step))
    assert {(stage, 15, 15), ("Examples for train.jsonl", 15, 15), ("Examples for test.jsonl", 5, 5)} <= set(seen)
