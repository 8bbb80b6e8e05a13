import json

import pytest
import torch

import minillm
from minillm import Conversation, MinillmError, Sampling
from minillm.analysis import rollout
from minillm.analysis.questions import Document, Question
from minillm.analysis.rollout.explaining import WHY, Metrics, metrics_of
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


def test_questions_that_cannot_count_are_reported(talker, command, tmp_path, monkeypatch):
    records = [{"question": f"Number {i}?", "answer": "Ada" if i % 2 else "never"} for i in range(8)]
    records += [{"question": "long " * 500, "answer": "x"}, {"question": "Star?", "answers": ["*"]}]
    (tmp_path / "questions.json").write_text(json.dumps(records))
    reply_with(monkeypatch, minillm.load_tokenizer(talker), ["It is Ada."] * 9)
    assert command("explain", "--model", talker, "--questions", "questions.json", "--out", "out") == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert [summary[f"n_{key}"] for key in ("questions", "too_long", "unscored", "right")] == [10, 1, 1, 4]
    assert summary["auroc"]["kl"]["low"] <= summary["auroc"]["kl"]["mean"] <= summary["auroc"]["kl"]["high"]
    assert command("explain", "--model", talker, "--prompt", "<i>Who</i>?", "--out", "one") == 0
    assert json.loads((tmp_path / "one/summary.json").read_text())["kl"] > 0


def reply_with(monkeypatch, tokenizer, texts):
    """Make the model reply with these texts, one for each prompt. Later ones get a lower log-probability."""
    replies = [tokenizer.encode(text) for text in texts]
    found = [minillm.Generation(ids, None, "max_tokens", -i * torch.ones(len(ids))) for i, ids in enumerate(replies)]
    monkeypatch.setattr(
        "minillm.analysis.sweep.generate_each", lambda _, prompts, **__: enumerate(found[: len(prompts)])
    )


def test_replies_are_judged_and_their_log_probability_is_a_rival_metric(talker, monkeypatch):
    model, tokenizer = minillm.load(talker)
    passage = Document("The mill is very old. Orrin built it in May.")
    questions = [Question("Who?", ["Orrin"], [passage]), Question("A or B?", ["B"]), Question("So?", ["no"])]
    reply_with(monkeypatch, tokenizer, ["Orrin built it in May.", "B", "I do not know", "Bob", passage.text])
    found = rollout.explain_questions(model, tokenizer, [*questions, questions[1], questions[0]])
    assert [check.is_right for check in found.checks] == [True, True, False, False, False]
    assert (found.summary()["n_right"], found.summary()["n_substring"]) == (2, 5)
    assert found.aurocs["log_prob"].mean == 1


def test_random_weights_do_no_better_than_guessing_a_letter(talker):
    questions = [Question(f"Question {i}: A or B or C or D?", [letter]) for i, letter in enumerate("ABCDABCD")]
    summary = rollout.explain_questions(*minillm.load(talker), questions).summary()
    assert summary["n_unscored"] == 0
    assert summary["n_right"] <= 2  # what guessing would get


def test_the_log_probability_is_that_of_the_answers_tokens(talker):
    model, tokenizer = minillm.load(talker)
    ids = tokenizer.chat([{"role": "user", "content": "Who?"}]).ids
    reply = minillm.generate(model, ids, max_tokens=5, sampling=Sampling.greedy()).tokens
    expected = float(minillm.score(model, ids, reply).log_probs.mean())
    found = rollout.explain(model, tokenizer, "Who?", max_tokens=5).summary()["log_prob"]
    assert found == pytest.approx(expected, abs=1e-4)


def test_uniform_attention_earns_no_label(talker, tmp_path):
    model, tokenizer = minillm.load(talker)
    with torch.no_grad():
        for layer in model.layers:
            layer.attn.qkv.weight[: model.config.n_heads * model.config.head_size] = 0
    found = rollout.explain(model, tokenizer, "Who was it that built the old mill?", max_tokens=4)
    (check,) = found.checks
    assert check.metrics == pytest.approx(check.baseline, rel=1e-2)
    assert (found.published_label(check.metrics), found.label(check)) == ("consistent", "inconclusive")
    assert "since uniform attention would be “consistent” too" in (found.save(tmp_path) / "report.html").read_text()
    assert found.label(check._replace(baseline=Metrics(0.01, 0.5, 1))) == "consistent"
    assert found.label(check._replace(metrics=Metrics(2, 0.5, 1))) == "suspect"
    assert found.label(check._replace(metrics=Metrics(2, 0.5, 1), baseline=Metrics(3, 0.1, 1))) == "inconclusive"


def test_what_is_too_long_is_refused_with_its_length_and_the_limit(talker):
    model, tokenizer = minillm.load(talker)
    limit = f"context holds {model.config.context_limit:,} tokens"
    with pytest.raises(MinillmError, match=rf"has 2,\d+ tokens, its two replies 48 each .*{limit}"):
        rollout.explain(model, tokenizer, "long " * 500)
    with pytest.raises(MinillmError, match=f"has 500,000 characters, .*{limit}"):
        rollout.explain(model, tokenizer, "long " * 100_000)
    with pytest.raises(MinillmError, match="the right answer has 27 tokens, and `max_tokens` is 8"):
        rollout.explain_questions(model, tokenizer, [Question("ที่ไหน", ["เชียงใหม่"])], max_tokens=8)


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
        reply = minillm.Generation(tokenizer.encode(text), None, finish, torch.zeros(len(text)))
        monkeypatch.setattr("minillm.analysis.sweep.generate_each", lambda *_, **__: [(0, reply)])
        return rollout.explain(model, tokenizer, "Who?").checks[0].metrics

    assert metrics(" Ada.\nQuestion:", "stop") == metrics(" Ada.", "max_tokens") != metrics(" Ada. Yes", "max_tokens")
