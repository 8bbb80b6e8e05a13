from collections import Counter

import pytest
import torch
import transformers

import minillm
from minillm import MinillmError, Sampling
from minillm.decoding.sampling import Sampler
from tests.tiny import random_ids

PROMPT = random_ids(30)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "settings", [(1.0, 0.7, 0, 1.0, 0.0), (1.3, 1.5, 20, 1.0, 0.0), (0.8, 0.6, 50, 0.9, 0.0), (1.1, 2.0, 100, 0.8, 0.3)]
)
def test_probabilities_equal_transformers(settings, seed):
    penalty, temperature, top_k, top_p, min_p = settings
    logits = torch.randn(1, 256, generator=torch.Generator().manual_seed(seed)) * 2
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 256),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    expected = transformers.LogitsProcessorList(steps)(torch.tensor([PROMPT]), logits.clone()).softmax(-1)[0]
    sampling = Sampling(repetition_penalty=penalty, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    ids, probabilities = sampling.candidates(logits[0], torch.isin(torch.arange(256), torch.tensor(PROMPT)))
    assert ids.tolist() == expected.nonzero()[:, 0].tolist()
    torch.testing.assert_close(probabilities.float(), expected[ids])


def test_top_k_keeps_ties_and_top_p_keeps_one():
    logits, used = torch.tensor([1.0, 3, 2, 2, 0]), torch.zeros(5, dtype=torch.bool)
    assert Sampling(top_k=2).candidates(logits, used)[0].tolist() == [1, 2, 3]
    assert Sampling(top_p=0).candidates(logits, used)[0].tolist() == [1]


def test_draws_follow_the_probabilities(tiny):
    sampler = Sampler(Sampling(seed=0), [0], tiny)
    logits = torch.tensor([0.2, 0.5, 0.3] + [0] * (tiny.config.vocab_size - 3)).log()
    counts = Counter(sampler.draw(logits) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(3)] == pytest.approx([0.2, 0.5, 0.3], abs=0.03)


def test_a_seed_fixes_the_reply(tiny):
    first, again, other = (minillm.generate(tiny, PROMPT, max_tokens=12, sampling=Sampling(seed=s)) for s in (1, 1, 2))
    assert first.tokens == again.tokens != other.tokens


def test_defaults_come_from_the_checkpoint(tiny, monkeypatch, caplog):
    assert Sampling.of(tiny).is_argmax
    assert Sampling.of(tiny, top_p=0.5, seed=None) == Sampling(top_k=50, top_p=0.5)
    stored = {"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.1, "num_beams": 1, "bad_words_ids": []}
    monkeypatch.setattr(tiny, "generation_defaults", stored)
    assert Sampling.of(tiny) == Sampling(temperature=0.7, top_k=50, repetition_penalty=1.1)
    assert not caplog.text


@pytest.mark.parametrize("stored", [{"top_k": -7}, {"top_k": "all"}, {"top_p": -1}, {"min_p": 3}, {"typical_p": 0.9}])
def test_a_stored_value_counts_only_where_it_is_read(tiny, monkeypatch, caplog, stored):
    (key,) = stored
    monkeypatch.setattr(tiny, "generation_defaults", stored)
    assert Sampling.of(tiny).is_argmax
    assert f"sets {key}" in caplog.text
    stored["do_sample"] = True
    assert Sampling.of(tiny, temperature=0).is_argmax
    with pytest.raises(MinillmError, match=f"generation config.*{key}"):
        minillm.generate(tiny, PROMPT)


def test_other_tools_ways_to_turn_a_filter_off(tiny, monkeypatch):
    monkeypatch.setattr(tiny, "generation_defaults", {"do_sample": True, "top_k": -1, "top_p": 2})
    assert Sampling.of(tiny) == Sampling(top_k=0, top_p=1)


def test_a_setting_that_is_not_implemented_needs_settings_of_ones_own(tiny, monkeypatch, caplog):
    monkeypatch.setattr(tiny, "generation_defaults", {"no_repeat_ngram_size": 3})
    with pytest.raises(MinillmError, match="sets no_repeat_ngram_size, which minillm does not implement"):
        Sampling.of(tiny, seed=0)
    assert Sampling.of(tiny, temperature=0).is_argmax
    assert "sets no_repeat_ngram_size, which minillm does not apply" in caplog.text


@pytest.mark.parametrize(
    "bad",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 1.5}, {"top_k": 2.5}, {"repetition_penalty": 0}],
)
def test_impossible_settings_are_refused(bad):
    with pytest.raises(MinillmError, match=next(iter(bad))):
        Sampling(**bad)
