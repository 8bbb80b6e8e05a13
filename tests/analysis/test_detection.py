import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import minillm
from minillm.analysis.options.retrieval import TrialOptions
from minillm.analysis.retrieval import Example, Needle, build_trials, detect, detect_labelled, read_examples, run_trials
from minillm.analysis.retrieval.heads import export
from minillm.analysis.retrieval.judging import is_over
from minillm.analysis.retrieval.scoring import SCORES
from minillm.analysis.sweep import Sweep
from tests.analysis.planted import COPY_HEAD
from tests.compare import logit_directions
from tests.tiny import FAMILIES, reference_model, write_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_every_score_ranks_a_planted_copy_head_first(planted, capfd):
    model, tokenizer = minillm.load(planted)
    capfd.readouterr()
    calls, files = [], {"needles": planted / "needles.jsonl", "haystack": planted / "haystack.txt"}
    detection = detect(model, tokenizer, **files, max_length=256, sweep=Sweep(lambda *call: calls.append(call)))
    assert len(detection.passed) == len(detection.outcomes) == 2 * 136
    assert detection.ranking[0] == (*COPY_HEAD, 1.0, 1.0, 1.0, 1.0)
    assert detection.retrieval_heads == detection.ranking[:1]
    assert detection.rankings["logit"].heads[0][:2] == COPY_HEAD
    stages = {"Short trials": 2 * 10, "Long trials": 2 * 126}
    assert calls == [(name, done, total) for name, total in stages.items() for done in range(total + 1)]
    assert [outcome.trial for outcome in detection.outcomes] == detection.plan.trials
    assert capfd.readouterr() == ("", "")

    # The head follows the marks of the question to where they stand in the needle.
    needle = Needle("the code is #BFZK7 W.", "what follows #BFZK7?", "W")
    unread = detect(model, tokenizer, needles=[needle], haystack=files["haystack"], max_length=64, scores=["query"])
    assert unread.ranking[0][:2] == COPY_HEAD
    assert {outcome.verdict for outcome in unread.outcomes} == {None}


def test_a_provisional_ranking_shows_before_the_long_trials(planted, capfd):
    files = {"needles": planted / "needles.jsonl", "haystack": planted / "haystack.txt"}
    detect(*minillm.load(planted), **files, max_length=128, lengths=4, progress=True)
    before, _, _ = capfd.readouterr().err.partition("Long trials")
    assert "Provisional ranking, from 2 short trials: 1-2 (1.00)" in before


def test_failed_trials_are_counted_by_length_and_their_attention_stands_beside_the_passed_ones(planted):
    # The copy head looks for what follows the last character, and a space is followed by many things.
    needles = [Needle("the code is #BFZK7.", "what is it?", "BFZK7"), Needle("the word is MW38YH.", "what?", "MW38YH")]
    options = {"needles": needles, "haystack": planted / "haystack.txt", "max_length": 256, "lengths": 2}
    detection = detect(*minillm.load(planted), **options, scores="copy", max_tokens=8)
    rates = detection.to_frame("pass_rate")[["length", "n_trials", "n_passed", "percent"]]
    assert rates.to_numpy().tolist() == [[128, 2, 1, 50], [256, 4, 2, 50]]
    best = detection.to_frame("needle_attention").iloc[0]
    assert (best["layer"], best["head"]) == COPY_HEAD
    assert best["passed"] > 0.99 > 0.2 > best["failed"]
    assert detection.summary()["needle_attention"].keys() == {"passed", "failed"}


def test_a_question_before_the_haystack_gives_no_query_score(planted):
    options = {"needles": planted / "needles.jsonl", "haystack": planted / "haystack.txt", "max_length": 64}
    options |= {"lengths": 1, "prompt_format": "{question}\n{context}"}
    assert list(detect(*minillm.load(planted), **options).rankings) == ["copy", "logit"]
    with pytest.raises(minillm.MinillmError, match=r"needs a \{question\} after"):
        detect(*minillm.load(planted), **options, scores="query")


def test_the_table_for_duoattention_lies_between_0_and_1(planted, tmp_path):
    files = {"needles": planted / "needles.jsonl", "haystack": planted / "haystack.txt"}
    detection = detect(*minillm.load(planted), **files, max_length=64, lengths=1, scores="logit")
    assert detection.ranking[0].score > 1
    export(detection, tmp_path)
    assert np.loadtxt(tmp_path / "kv_heads.tsv").tolist() == [[0, 0], [0, 1]]


def test_labelled_examples_find_the_planted_head_and_a_null_question_scores_0(planted, tmp_path):
    model, tokenizer = minillm.load(planted)
    paragraphs = [{"idx": 7, "title": "one", "paragraph_text": "#BFZK7"}, {"idx": "b", "paragraph_text": "@MW38YH"}]
    items = [{"question": q, "paragraphs": paragraphs, "gt_docs": [gold]} for q, gold in [("#BFZK", 7), ("@MW38", "b")]]
    (path := tmp_path / "examples.json").write_text(json.dumps(items))
    assert read_examples(path)[0] == ("#BFZK", ["one\n#BFZK7", "@MW38YH"], [0])
    assert detect_labelled(model, tokenizer, path).ranking[0][:2] == COPY_HEAD
    assert detect_labelled(model, tokenizer, [Example("N/A", ["#BFZK7"], [0])]).scores.abs().max() < 1e-6
    path.write_text(json.dumps([items[0] | {"gt_docs": [8]}]))
    with pytest.raises(minillm.MinillmError, match="line 1: gt_docs names '8'"):
        read_examples(path)


def test_logit_and_query_scores_equal_their_formulas_on_transformers_maps(talker):
    (model, tokenizer), reference, values = minillm.load(talker), reference_model(talker), {}
    for block in reference.model.layers:
        block.self_attn.v_proj.register_forward_hook(lambda module, x, y: values.update({module: y[0]}))
    plan = build_trials(
        tokenizer, 2048, TrialOptions(needles=[Needle("It is Zyx.", "What?", "Zyx")], max_length=32, lengths=1)
    )
    reply = minillm.generate(model, plan.trials[0].prompt_ids, max_tokens=1).tokens
    ids, span = list(plan.trials[0].prompt_ids), plan.trials[0].span
    for _ in range(9):  # until the model writes a token of the answer
        ids[span.start] = reply[0]
        reply = minillm.generate(model, ids, max_tokens=1).tokens
    trial = replace(plan.trials[0], prompt_ids=ids)
    one_step = replace(plan, trials=[trial], settings=replace(plan.settings, max_tokens=1))
    (outcome,) = run_trials(model, tokenizer, one_step, ["logit", "query"])

    queries, keys = trial.focus
    null = torch.cat(
        reference(torch.tensor([ids[: queries.start] + trial.null_question]), output_attentions=True).attentions
    )
    maps = torch.cat(reference(torch.tensor([ids]), output_attentions=True).attentions)
    calibrated = maps[:, :, queries].mean(2)[..., keys] - null[:, :, queries.start :].mean(2)[..., keys]
    kept = calibrated > calibrated.mean(-1, keepdim=True) - 2 * calibrated.std(-1, keepdim=True)
    torch.testing.assert_close(outcome.scores["query"][0], (calibrated * kept).sum(-1), rtol=0, atol=1e-5)
    along = logit_directions(reference, ids, reply[0])[-1]
    for layer, block in enumerate(reference.model.layers):
        direction = (along @ block.self_attn.o_proj.weight).view(6, 16)
        v = values[block.self_attn.v_proj].view(-1, 2, 16).repeat_interleave(3, 1)
        phi = maps[layer, :, -1] * torch.einsum("hd,khd->hk", direction, v)
        inside = phi[:, span].sum(1)
        expected = inside - len(span) / (len(ids) - len(span)) * (phi.sum(1) - inside)
        torch.testing.assert_close(outcome.scores["logit"][0, layer], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_never_answers_gets_no_ranking(tmp_path, family):
    model, tokenizer = minillm.load(write_checkpoint(tmp_path, family, tokenizer=True))
    needle = Needle("Its name is Zyx.", "Name?", "Zyx")
    detection = detect(model, tokenizer, needles=[needle], max_length=32, max_tokens=3)
    assert detection.ranking == []
    assert "the best had 0%" in detection.why_no_ranking
    assert list(detection.rankings) == ["query"]
    with pytest.raises(minillm.MinillmError, match=r"none of the \d+ trials passed"):
        detection.scores  # noqa: B018


def test_a_bare_import_reaches_detect():
    subprocess.run([sys.executable, "-c", "import minillm; minillm.analysis.retrieval.detect"], check=True)


@pytest.mark.hub
def test_replies_and_scores_equal_a_replay_in_transformers():
    """One uncached pass over prompt and reply shows what transformers chooses at every step, and where it looks."""
    model, tokenizer = minillm.load(SMOL, "float32")
    plan = build_trials(tokenizer, model.config.context_limit, TrialOptions(max_length=256))
    outcomes = run_trials(model, tokenizer, replace(plan, trials=plan.trials[::31]), list(SCORES))
    reference, tokenizer = reference_model(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    assert len({outcome.trial.needle for outcome in outcomes if outcome.passed}) >= 3
    assert max(outcome.scores["copy"].max() for outcome in outcomes) > 0.9

    for outcome in outcomes:
        prompt, span, reply = outcome.trial.prompt_ids, outcome.trial.span, outcome.verdict.reply_ids
        assert tokenizer.decode(prompt[span.start : span.stop]).removeprefix(" ") == outcome.trial.needle.answer
        replay = reference(torch.tensor([prompt + reply[:-1]]), output_attentions=True, logits_to_keep=len(reply))
        assert replay.logits[0].argmax(-1).tolist() == reply

        over = [
            token == tokenizer.eos_token_id
            or step == 50
            or is_over(outcome.trial.needle, tokenizer.decode(reply[:step]))
            for step, token in enumerate(reply, 1)
        ]
        assert over == [False] * (len(reply) - 1) + [True]

        for layer, weights in enumerate(replay.attentions):
            on_answer = weights[0, :, len(prompt) - 1 :, span.start : span.stop][:, : len(span)].sum(-1).mean(-1)
            torch.testing.assert_close(outcome.attention[layer], on_answer, rtol=0, atol=1e-4)
            for head, keys in enumerate(weights[0, :, len(prompt) - 1 :].argmax(-1).tolist()):
                copies = {key for key, token in zip(keys, reply, strict=True) if key in span and prompt[key] == token}
                assert outcome.scores["copy"][0, layer, head] == pytest.approx(len(copies) / len(span), abs=1e-12)


def test_one_passed_trial_gives_no_narrow_interval(planted):
    needles = [Needle("the code is #BFZK7.", "what is it?", "BFZK7")]
    options = {"needles": needles, "haystack": planted / "haystack.txt", "max_length": 64, "lengths": 1}
    detection = detect(*minillm.load(planted), **options)
    assert detection.ranking[0][:5] == (*COPY_HEAD, 1, 0, 1)
    assert detection.pass_rates[0].percent == (100, 0, 100)
    assert json.loads(json.dumps(detection.summary()))["needle_attention"]["passed"]["low"] == 0
