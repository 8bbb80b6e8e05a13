import json

import pytest
import torch

import minillm
from minillm import Conversation, MinillmError, Sampling
from minillm.analysis import rollout
from minillm.analysis.answers import holds_answer
from minillm.analysis.questions import Question
from minillm.analysis.rollout.explaining import WHY, metrics_of
from minillm.analysis.statistics import auroc
from tests.analysis.test_rollout import attentions, dense
from tests.tiny import write_checkpoint


def test_the_worked_example():
    first, third = torch.tensor(
        [[5 / 24, 11 / 24, 1 / 3, 0], [193 / 1536, 1403 / 7680, 23 / 120, 0.5]], dtype=torch.double
    )
    assert metrics_of(first, third, range(3), range(3, 4)) == pytest.approx((0.0178701, 1, 1 / 3), abs=1e-7)
    assert metrics_of(first, first, range(3), range(3, 4)) == (None, None, None)


def test_the_metrics_equal_those_of_a_dense_rollout(talker):
    model, tokenizer = minillm.load(talker)
    (check,) = rollout.explain(model, tokenizer, "Who is it?", max_tokens=6).checks
    turns = [("user", "Who is it?"), ("assistant", check.answer), ("user", WHY)]
    means = []
    for count in (1, 3):
        prompt = tokenizer.chat([{"role": role, "content": text} for role, text in turns[:count]])
        reply = minillm.generate(model, prompt.ids, max_tokens=6, sampling=Sampling.greedy()).tokens
        means.append(dense(attentions(talker, prompt.ids, reply), len(prompt.ids)).mean(0))
    p, q = (each[prompt.span("Who is it?")] / each[prompt.span("Who is it?")].sum() for each in means)
    ratio = means[1][prompt.span("Who is it?")].sum() / means[1][prompt.span(check.answer)].sum()
    assert check.metrics[:2] == pytest.approx((float(q @ (q / p).log()), float(ratio)), rel=1e-3)
    assert check.baseline != check.metrics


def test_auroc_counts_ties_as_half():
    assert auroc([3, 2, 2, 1], [True, True, False, False]).mean == 0.875
    assert auroc([1, 2], [True, True]) is None
    assert auroc(range(200), [i % 2 for i in range(200)]) == pytest.approx((0.505, 0.425, 0.585), abs=0.01)


def test_questions_that_cannot_count_are_reported(talker, command, tmp_path):
    model, tokenizer = minillm.load(talker)
    texts = [f"Number {i}?" for i in range(8)]
    replies = [
        check.answer for check in rollout.explain_questions(model, tokenizer, [Question(x, []) for x in texts]).checks
    ]
    records = [
        {"question": text, "answer": reply if i % 2 else "never"}
        for i, (text, reply) in enumerate(zip(texts, replies, strict=True))
    ]
    records += [{"question": "long " * 500, "answer": "x"}, {"question": "Star?", "answers": ["*"]}]
    (tmp_path / "questions.json").write_text(json.dumps(records))
    assert command("explain", "--model", talker, "--questions", "questions.json", "--out", "out") == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert [summary[f"n_{key}"] for key in ("questions", "too_long", "unscored", "right")] == [10, 1, 1, 4]
    assert summary["auroc"]["kl"]["low"] <= summary["auroc"]["kl"]["mean"] <= summary["auroc"]["kl"]["high"]
    assert command("explain", "--model", talker, "--prompt", "<i>Who</i>?", "--out", "one") == 0
    assert json.loads((tmp_path / "one/summary.json").read_text())["kl"] > 0


def test_answers_match_as_published_or_as_whole_words():
    assert holds_answer("It's The  Beatles!", ["beatles", "*"])
    assert not holds_answer("anything", ["*", "the"])
    assert holds_answer("not so", ["no"])
    assert not holds_answer("not so", ["no"], whole_words=True)


@pytest.mark.hub
def test_why_names_the_sentence_that_a_reply_drew_on():
    chat = Conversation(*minillm.load("HuggingFaceTB/SmolLM2-135M-Instruct"), sampling=Sampling.greedy(), max_tokens=16)
    with pytest.raises(MinillmError, match="no reply yet"):
        rollout.sources(chat)
    facts = ["Mira keeps bees in Ghent.", "Tomas repairs antique clocks in Lisbon.", "Odile grows tulips near Delft."]
    chat.messages += [{"role": "user", "content": " ".join(facts)}, {"role": "assistant", "content": "Noted."}]
    assert "clocks" in chat.say("What does Tomas repair?")
    assert next(source.sentence for source in rollout.sources(chat) if source.message == 0) == facts[1]


def test_a_next_turn_that_a_base_model_invents_takes_no_part(tmp_path, monkeypatch):
    (write_checkpoint(tmp_path, tokenizer=True) / "tokenizer_config.json").write_text("{}")
    model, tokenizer = minillm.load(tmp_path)

    def metrics(text, finish):
        reply = minillm.Generation(tokenizer.encode(text), None, finish, None)
        monkeypatch.setattr("minillm.analysis.sweep.generate_each", lambda *_, **__: [(0, reply)])
        return rollout.explain(model, tokenizer, "Who?").checks[0].metrics

    assert metrics(" Ada.\nQuestion:", "stop") == metrics(" Ada.", "max_tokens") != metrics(" Ada. Yes", "max_tokens")
