"""Activation patching against a plain loop in transformers."""

import json
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

import minillm
from minillm import MinillmError
from minillm.analysis import tracing
from tests.compare import assert_same_logits
from tests.tiny import reference_model, write_checkpoint

CLEAN, CORRUPT = "So Ada (", "So Bob ("
HEAD_SIZE = 16
# The module of transformers at each site, and whether the site is its input.
MODULES = {
    "llama": {
        "heads": ("model.layers.{}.self_attn.o_proj", True),
        "q": ("model.layers.{}.self_attn.q_proj", False),  # Before RoPE, which turns both prompts alike.
        "k": ("model.layers.{}.self_attn.k_proj", False),
        "v": ("model.layers.{}.self_attn.v_proj", False),
        "resid_pre": ("model.layers.{}", True),
        "attn_out": ("model.layers.{}.self_attn.o_proj", False),
        "mlp_act": ("model.layers.{}.mlp.down_proj", True),
        "mlp_out": ("model.layers.{}.mlp", False),
        "resid": ("model.layers.{}", False),
    },
    "gpt2": {"heads": ("transformer.h.{}.attn.c_proj", True), "mlp_out": ("transformer.h.{}.mlp", False)},
}
ANSWERS = {
    "one token": ([7], None),
    "one token against one": ([7], [9]),
    "several tokens": ([7, 8, 9], None),
    "several against others": ([7, 8, 9], [5, 6]),
    "alike at first": ([7, 8, 5], [7, 9]),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_checkpoint(tmp_path_factory.mktemp(family), family, tokenizer=True))


@pytest.fixture(scope="module")
def models_of(folder_of):
    return cache(lambda family: (*minillm.load(folder_of(family), device="cpu"), reference_model(folder_of(family))))


@pytest.fixture
def loaded(models_of):
    return models_of("llama")[:2]


def log_prob(reference, prompt, answer):
    logits = reference(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer].sum()


def hooked(module, is_input, change):
    if is_input:
        return module.register_forward_pre_hook(lambda _, inputs: (change(inputs[0]), *inputs[1:]))
    return module.register_forward_hook(lambda _, inputs, output: change(output))


def plain_loop(reference, site, clean, corrupt, answer):
    """Return [layer, head or token]: the change in an answer's log-probability, from one whole run for each."""
    name, is_input = MODULES[reference.config.model_type][site]
    modules = [reference.get_submodule(name.format(layer)) for layer in range(2)]
    sources = []
    for module in modules:
        with hooked(module, is_input, lambda x: sources.append(x) or x):
            log_prob(reference, clean, answer)

    if site in ("heads", "q", "k", "v"):
        starts = range(0, sources[0].shape[-1], HEAD_SIZE)
        parts = [np.s_[0, : len(clean), start : start + HEAD_SIZE] for start in starts]
    else:
        parts = [np.s_[0, token] for token in range(len(clean))]

    def patched(layer, part):
        def patch(x):
            x = x.clone()
            x[part] = sources[layer][part]
            return x

        with hooked(modules[layer], is_input, patch):
            return log_prob(reference, corrupt, answer)

    values = torch.stack([patched(layer, part) for layer, part in product(range(2), parts)])
    return values.view(2, -1) - log_prob(reference, corrupt, answer)


@pytest.mark.parametrize(
    ("family", "site", "answers"),
    [
        *(("llama", site, answers) for site in ("heads", "resid") for answers in ANSWERS),
        *(("llama", site, "several against others") for site in MODULES["llama"] if site not in ("heads", "resid")),
        *(("gpt2", site, "one token against one") for site in MODULES["gpt2"]),
    ],
)
def test_it_equals_a_plain_loop(family, site, answers, models_of):
    model, tokenizer, reference = models_of(family)
    target, against = ANSWERS[answers]
    clean, corrupt = tokenizer.encode(CLEAN), tokenizer.encode(CORRUPT)

    got = tracing.patch(model, tokenizer, CLEAN, CORRUPT, target, against, site)
    place = len(got.clean_tokens) - len(clean)
    if against:
        assert place == (target[0] == against[0])
    clean, corrupt = clean + target[:place], corrupt + target[:place]

    def metric(measure):
        return measure([target[place]]) - (measure([against[place]]) if against else 0)

    assert got.effects.abs().max() > 0.01
    assert_same_logits(got.effects, metric(lambda answer: plain_loop(reference, site, clean, corrupt, answer)))
    assert_same_logits(torch.tensor(got.clean), metric(lambda answer: log_prob(reference, clean, answer)))
    assert_same_logits(torch.tensor(got.corrupt), metric(lambda answer: log_prob(reference, corrupt, answer)))


def test_the_stream_within_a_block_carries_what_the_one_after_it_does(loaded):
    within, after = (tracing.patch(*loaded, CLEAN, CORRUPT, "xy", site=site) for site in ("resid_mid", "resid"))
    assert_same_logits(within.effects, after.effects)


@pytest.mark.parametrize(("target", "against"), [("x", "y"), ("xyz", None), ("1879", "1856"), ("Jane", "Mark")])
def test_the_last_stream_brings_the_clean_answer_back(loaded, target, against):
    got = tracing.patch(*loaded, CLEAN, CORRUPT, target, against, site="resid")
    assert abs(got.clean - got.corrupt) > 0.01
    assert float(got.effects[-1, -1]) == pytest.approx(got.clean - got.corrupt, abs=1e-4)
    assert not got.effects[:, : len("So ")].any()


@pytest.mark.parametrize("against", [None, "XYC7"])
def test_a_head_is_found_that_acts_only_within_the_answer(planted, against):
    got = tracing.patch(*minillm.load(planted), "a (XYB7 or (", "a (XYC7 or (", "XYB7", against)
    assert (got.measured, "".join(got.corrupt_tokens)) == ("B", "a (XYC7 or (XY")
    assert got.strongest(1) == [(1, 2, pytest.approx(got.clean - got.corrupt, rel=1e-3))]


def test_both_answers_are_read_from_the_same_logits(loaded, monkeypatch):
    rows, logits = [], loaded[0].logits
    monkeypatch.setattr(loaded[0], "logits", lambda x: rows.append(len(x)) or logits(x))
    got = tracing.patch(*loaded, CLEAN, CORRUPT, "xyz", "abc")
    assert sum(rows) == 2 + got.effects.numel()


@pytest.mark.parametrize("site", ["heads", "resid"])
def test_small_passes_give_the_same(site, loaded, rows_per_pass):
    whole = tracing.patch(*loaded, CLEAN, CORRUPT, "xy", site=site)
    rows_per_pass(5)
    assert_same_logits(tracing.patch(*loaded, CLEAN, CORRUPT, "xy", site=site).effects, whole.effects)


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, iter, lambda ids: torch.tensor([ids])])
def test_ids_give_what_their_text_does(form, loaded):
    texts = CLEAN, CORRUPT, "xy", "z"
    got = tracing.patch(*loaded, *(form(loaded[1].encode(text)) for text in texts))
    assert torch.equal(got.effects, tracing.patch(*loaded, *texts).effects)


def test_prompts_give_what_their_text_does(loaded):
    got = tracing.patch(*loaded, loaded[1].prompt(CLEAN), loaded[1].prompt(CORRUPT), "x")
    assert torch.equal(got.effects, tracing.patch(*loaded, CLEAN, CORRUPT, "x").effects)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"corrupt": "So Carol ("}, "has 8 tokens and the corrupt one 10"),
        ({"corrupt": CLEAN}, "are the same"),
        ({"clean": " "}, "the prompt is empty"),
        ({"target": ""}, "empty"),
        ({"target": []}, "empty"),
        ({"target": [272]}, "no token 272"),
        ({"against": [-1]}, "no token -1"),
        ({"against": "x"}, "always 0"),
        ({"against": "xy"}, "the start of the other"),
        ({"site": "logits"}, "choose from"),
        ({"clean": "a" * 1500, "corrupt": "b" * 1500, "site": "resid"}, "limited to"),
    ],
)
def test_refusals(changes, message, loaded):
    with pytest.raises(MinillmError, match=message):
        tracing.patch(*loaded, **{"clean": CLEAN, "corrupt": CORRUPT, "target": "x"} | changes)


@pytest.mark.parametrize(("site", "unit"), [("heads", "head"), ("mlp_out", "token")])
def test_a_result_is_saved_and_opened(site, unit, loaded, tmp_path):
    made = tracing.patch(*loaded, CLEAN, CORRUPT, "x", "y", site)
    made.save(tmp_path / "out")
    opened = minillm.load_result(tmp_path / "out")
    assert opened.summary()["effects"] == made.effects.tolist()
    assert list(made.to_frame().columns) == ["layer", unit, "effect"]
    pd.testing.assert_frame_equal(opened.to_frame(), made.to_frame())
    assert len(repr(made)) < 500


FLAGS = ["--prompt", CLEAN, "--corrupt", CORRUPT, "--target", "x"]


@pytest.mark.parametrize("site", ["heads", "resid"])
def test_the_command(site, command, folder_of, loaded, tmp_path, capsys):
    flags = [*FLAGS, "--against", "y", "--site", site, "--out", "out"]
    assert command("trace", "--model", folder_of("llama"), *flags) == 0
    expected = tracing.patch(*loaded, CLEAN, CORRUPT, "x", "y", site)
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert_same_logits(torch.tensor(summary["effects"]), expected.effects)
    assert f"{expected.strongest()[0][2]:+.3f}" in capsys.readouterr().out
    assert (tmp_path / "out/report.html").is_file()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (FLAGS[:4], "its answer as --target"),
        ([*FLAGS, "--subject", "Ada"], "--subject is for tracing with noise"),
        ([*FLAGS, "--against", "x"], "--target and --against are the same"),
        (["--against", "y"], "--against is for patching"),
    ],
)
def test_the_command_names_its_flags(flags, message, command, folder_of):
    assert message in command("trace", "--model", folder_of("llama"), *flags)
