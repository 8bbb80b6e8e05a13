import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import transformers

import minillm
from minillm.analysis.retrieval import build_trials, detect, run_trials
from tests.analysis.planted import COPY_HEAD, write_planted
from tests.tiny import FAMILIES, reference_model, write_checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_planted_copy_head_is_ranked_first(tmp_path, capfd):
    model, tokenizer = minillm.load(write_planted(tmp_path))
    capfd.readouterr()
    calls = []
    detection = detect(
        model,
        tokenizer,
        needles=tmp_path / "needles.jsonl",
        haystack=tmp_path / "haystack.txt",
        max_length=256,
        progress=lambda *call: calls.append(call),
    )
    assert len(detection.passed) == len(detection.outcomes) == 2 * 136
    assert detection.ranking[0] == (*COPY_HEAD, 1.0, 1.0)
    assert detection.retrieval_heads == detection.ranking[:1]
    assert calls == [(done, 272) for done in range(1, 273)]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_never_answers_gets_no_ranking(tmp_path, family):
    model, tokenizer = minillm.load(write_checkpoint(tmp_path, family, tokenizer=True))
    needle = minillm.analysis.retrieval.Needle("Its name is Zyx.", "Name?", "Zyx")
    detection = detect(model, tokenizer, needles=[needle], max_length=32, max_tokens=3)
    assert detection.ranking == []
    assert "the best had 0%" in detection.why_no_ranking
    with pytest.raises(minillm.MinillmError, match=r"none of the \d+ trials passed"):
        detection.scores  # noqa: B018


def test_a_bare_import_reaches_detect():
    subprocess.run([sys.executable, "-c", "import minillm; minillm.analysis.retrieval.detect"], check=True)


@pytest.mark.hub
def test_replies_and_scores_equal_a_replay_in_transformers():
    """One uncached pass over prompt and reply shows what transformers chooses at every step, and where it looks."""
    model, tokenizer = minillm.load(SMOL, "float32")
    plan = build_trials(tokenizer, model.config.context_limit, max_length=256)
    outcomes = run_trials(model, tokenizer, replace(plan, trials=plan.trials[::31]))
    reference, tokenizer = reference_model(SMOL), transformers.AutoTokenizer.from_pretrained(SMOL)
    assert {outcome.trial.needle for outcome in outcomes if outcome.passed} == set(plan.needles)
    assert max(outcome.scores.max() for outcome in outcomes) > 0.9

    for outcome in outcomes:
        prompt, span, reply = outcome.trial.prompt_ids, outcome.trial.span, outcome.reply_ids
        assert tokenizer.decode(prompt[span.start : span.stop]) == " " + outcome.trial.needle.answer
        replay = reference(torch.tensor([prompt + reply[:-1]]), output_attentions=True, logits_to_keep=len(reply))
        assert replay.logits[0].argmax(-1).tolist() == reply

        over = [
            token == tokenizer.eos_token_id or step == 50 or "\n" in tokenizer.decode(reply[:step]).lstrip()
            for step, token in enumerate(reply, 1)
        ]
        assert over == [False] * (len(reply) - 1) + [True]

        for layer, weights in enumerate(replay.attentions):
            for head, keys in enumerate(weights[0, :, len(prompt) - 1 :].argmax(-1).tolist()):
                copies = {key for key, token in zip(keys, reply, strict=True) if key in span and prompt[key] == token}
                assert outcome.scores[layer, head].item() == pytest.approx(len(copies) / len(span), abs=1e-12)
