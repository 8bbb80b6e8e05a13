"""Traces against plain hooks on transformers, a whole pass for each cell, under the same noise."""

import math
from contextlib import ExitStack

import pytest
import torch

import minillm
from minillm import MinillmError
from minillm.analysis.facts import Fact, encode
from minillm.analysis.options.tracing import TraceOptions
from minillm.analysis.tracing import KINDS, trace, trace_facts
from minillm.analysis.tracing.average import token_groups
from minillm.analysis.tracing.kinds import windows
from minillm.analysis.tracing.runs import RECORDED, Runs
from minillm.analysis.tracing.single import draw_noise, embedding_std
from minillm.analysis.tracing.targets import first_dependent
from tests.tiny import PLAIN_BLOCKS, reference_model, write_checkpoint

FACT = "So Ada is", "Ada"


@pytest.fixture(scope="module")
def loaded(talker):
    return minillm.load(talker)


def restored_by_hooks(reference, cloze, noise, restore, hold=()):
    """Row 0 is clean. `restore` and `hold` are (site, layer, token): made clean, or kept as the noise left them."""
    is_gpt2 = reference.config.model_type == "gpt2"
    blocks = reference.transformer.h if is_gpt2 else reference.model.layers

    def module(site, layer):
        block = blocks[layer]
        attention = block.attn.c_proj if is_gpt2 else block.self_attn.o_proj
        return {"resid": block, "mlp_out": block.mlp, "attn_out": attention}[site]

    def corrupt(_, ids, x):
        x[1:, cloze.subject.start : cloze.subject.stop] += noise

    def watcher(place):
        def change(_, x, y):
            if place in restore:
                y[1:, place[2]] = y[0, place[2]]
            else:
                y[:, place[2]] = kept.setdefault(place, y[:, place[2]].clone())

        return module(*place[:2]).register_forward_hook(change)

    kept = {}
    with ExitStack() as hooks:
        hooks.enter_context(reference.get_input_embeddings().register_forward_hook(corrupt))
        for places in (hold, restore):  # The first run only keeps what is to be held.
            for place in places:
                hooks.enter_context(watcher(place))
            logits = reference(torch.tensor([cloze.ids] * (1 + len(noise)))).logits[1:, -len(cloze.target) :]
    return logits.softmax(-1)[:, range(len(cloze.target)), cloze.target].prod(-1).mean().item()


@pytest.mark.parametrize(("family", "target"), [*((family, "x") for family in PLAIN_BLOCKS), ("llama", " xy")])
def test_every_kind_equals_hooks_on_transformers(tmp_path, rows_per_pass, family, target):
    folder = write_checkpoint(
        tmp_path, family, tokenizer=True, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 3}
    )
    (model, tokenizer), reference = minillm.load(folder), reference_model(folder)
    rows_per_pass(20)
    settings = TraceOptions(kinds=list(KINDS), samples=2, window=2)
    got = trace(model, tokenizer, "a Jo:(", "Jo", target, **vars(settings))
    noise = draw_noise(model, got.cloze, settings, embedding_std(model, [got.cloze]))
    assert got.p_corrupt == pytest.approx(restored_by_hooks(reference, got.cloze, noise, []), rel=1e-4)
    for name, (_, site, severed) in KINDS.items():
        for token in (1, 3, 5):
            for layer, window in enumerate(windows(name, 3, settings.window)):
                hold = [(severed, above, token) for above in range(layer + 1, 3)] if severed else []
                expected = restored_by_hooks(reference, got.cloze, noise, [(site, at, token) for at in window], hold)
                assert got.scores[name][token, layer] == pytest.approx(expected, rel=1e-4)
        assert got.effects[name].abs().max() > 0.02 * got.p_corrupt


def test_the_identities(loaded):
    silent, got = trace(*loaded, *FACT, noise=0), trace(*loaded, *FACT)
    assert got.known
    assert silent.p_corrupt == pytest.approx(silent.p_clean, rel=1e-5)
    assert all(table.abs().max() < 1e-6 for table in silent.effects.values())
    assert not any(table[:3].any() for table in got.effects.values())
    assert got.p_clean > 1.5 * got.p_corrupt
    assert got.scores["hidden"][:, -1].tolist() == pytest.approx([got.p_corrupt] * 8 + [got.p_clean], rel=1e-4)
    clean = minillm.record(loaded[0], got.cloze.ids, sites=RECORDED)
    runs = Runs(clean, loaded[1], got.cloze, torch.randn(3, 3, 48))
    everywhere = runs.restored("resid", [range(9)], [range(layer, layer + 1) for layer in range(4)])
    assert everywhere.flatten().tolist() == pytest.approx([got.p_clean] * 12, rel=1e-4)


@pytest.mark.parametrize("target", ["xyz", " 1879", "塔"])
def test_the_last_state_gives_back_the_whole_effect_for_any_target(loaded, target):
    got = trace(*loaded, *FACT, target, kinds="hidden")
    assert abs(got.p_clean - got.p_corrupt) > 0.05 * got.p_clean
    assert float(got.scores["hidden"][-1, -1]) == pytest.approx(got.p_clean, rel=1e-4)
    assert len(got.tokens) == len(got.scores["hidden"])
    whole = encode(loaded[1], Fact.of(*FACT, target))
    assert got.p_target == pytest.approx(float(minillm.score(loaded[0], *whole[:2]).log_probs.sum().exp()), rel=1e-4)


def test_tokens_that_do_not_depend_on_the_subject_join_the_prompt(planted):
    """The model copies "XYB7" from the prompt, and only the B is the subject's."""
    model, tokenizer = minillm.load(planted)
    fact = "a (XY{}7 or (", "B", "XYB7"
    got = trace(model, tokenizer, *fact, noise=30)
    assert (got.target, got.traced, "".join(got.tokens)) == ("XYB7", "B", "a (XYB7 or (XY")
    assert [head[:2] for head in got.heads if head.confirmed] == [(1, 2)]

    average = trace_facts(model, tokenizer, [Fact.of(*fact)], noise=30)
    assert average.traces[0].cloze == got.cloze
    assert average.p_clean - average.p_corrupt > 0.5
    assert float(average.effects["hidden"][-1, -1]) == pytest.approx(average.p_clean - average.p_corrupt, rel=1e-4)


@pytest.mark.parametrize(
    ("target", "losses", "place"),
    [("abc", [0.1, 1, 9], 1), ("abc", [0.1, 0.3, -2], 1), (" 18", [3, 0, 1], 2), ("  ", [0, 1], 1)],
)
def test_the_traced_token_is_the_first_that_loses_half_or_else_the_most(loaded, target, losses, place):
    assert first_dependent(loaded[1], loaded[1].encode(target), losses) == place


def test_a_trace_reads_the_clean_prompt_once(loaded, passes):
    got = trace(*loaded, *FACT, kinds="hidden", samples=3)
    assert passes == [len(got.tokens), 3 * len(got.tokens)]  # Reruns are not counted here.


def add_second_choice(model, tokenizer, monkeypatch, text, odds):
    """Give another token these odds against the planted model's answer B, in every run."""
    answer, other = tokenizer.encode("B" + text)
    plain = model.logits_unchecked

    def logits(x):
        found = plain(x).clone()
        found[:, other] = found[:, answer] + math.log(odds)
        return found

    monkeypatch.setattr(model, "logits_unchecked", logits)


@pytest.mark.parametrize(("share", "verdict"), [(0.23, "The model knows"), (0.002, "The model hardly knows")])
def test_a_second_choice_is_known_unless_it_is_unlikely(planted, monkeypatch, share, verdict):
    model, tokenizer = minillm.load(planted)
    add_second_choice(model, tokenizer, monkeypatch, "Q", share / (1 - share))
    got = trace(model, tokenizer, "a (B or (", "B", "Q", noise=30)
    assert (got.p_target, got.rank, got.prediction) == (pytest.approx(share, rel=1e-3), 2, "B")
    assert got.knowledge.startswith(verdict)
    assert f"{share:.1%}" in got.knowledge
    assert got.has_effect
    assert max(head.effect for head in got.heads) > 0.5 * share
    assert got.known == any(head.confirmed for head in got.heads) == (share > 0.05)

    facts = [Fact.of("a (B or (", "B", target) for target in "BQ"]
    assert len(trace_facts(model, tokenizer, facts, kinds="hidden", samples=1).unknown) == (share < 0.05)


@pytest.mark.parametrize("noise", [0, 0.02])
def test_no_head_is_confirmed_where_noise_has_no_effect(loaded, noise):
    got = trace(*loaded, *FACT, noise=noise, kinds="hidden")
    assert (got.known, got.has_effect) == (True, False)
    assert got.heads
    assert not any(head.confirmed for head in got.heads)
    assert "no clear effect" in got.no_finding


def test_a_head_whose_effect_comes_and_goes_with_the_noise_is_not_confirmed(loaded):
    got = trace(*loaded, *FACT, kinds="hidden")
    large = [head for head in got.heads if head.effect > 0.01 * (got.p_clean - got.p_corrupt)]
    assert got.has_effect
    assert any(head.low <= 0 for head in large)
    assert [head for head in got.heads if head.confirmed] == [head for head in large if head.low > 0]


@pytest.mark.hub
@pytest.mark.parametrize(
    ("prompt", "subject", "target", "traced"),
    [
        ("{} was written by", "Pride and Prejudice", "Jane Austen", " Jane"),
        ("{} was born in", "Albert Einstein", "1879", "8"),
        ("The {} is in", "Eiffel Tower", "Paris", " Paris"),
    ],
)
def test_a_real_model_has_a_late_site_and_a_head(prompt, subject, target, traced):
    got = trace(*minillm.load("HuggingFaceTB/SmolLM2-135M-Instruct"), prompt, subject, target, kinds="hidden")
    assert (got.traced, got.known) == (traced, True)
    assert float(got.effects["hidden"][-1, -1]) == pytest.approx(got.p_clean - got.p_corrupt, abs=0.02)
    assert (23, 5) in [head[:2] for head in got.heads if head.confirmed]


def test_noise_is_as_large_as_the_embeddings_that_it_is_added_to(tmp_path):
    model, tokenizer = minillm.load(write_checkpoint(tmp_path, "gemma2", tokenizer=True))
    cloze = encode(tokenizer, Fact.of(*FACT))
    embedded = minillm.record(model, cloze.prompt, sites="embed")["embed", 0][cloze.subject]
    assert embedding_std(model, [cloze]) == pytest.approx(float(embedded.std()), rel=1e-5)


def test_windows_follow_the_published_code():
    assert windows("mlp", 48)[17] == range(12, 22)
    assert windows("attn", 12)[:2] == [range(1), range(2)]


def test_a_planted_head_is_found_and_confirmed(planted):
    got = trace(*minillm.load(planted), "a #B or #", "B")
    assert (got.target, got.known) == ("B", True)
    assert [head[:2] for head in got.heads if head.confirmed] == [(1, 2)]


def test_facts_are_averaged_by_group_and_unknown_ones_are_counted(loaded):
    model, tokenizer = loaded
    prompts = [
        ("So Ada is (", "Ada"),
        ("I (", "I"),
        ("Bo (", "Bo"),
        ("To Jo (", "Jo"),
        ("Al, (", "Al"),
        ("Eve: (", "Eve"),
    ]
    singles = [trace(model, tokenizer, *each, kinds="hidden") for each in prompts]
    facts = [
        Fact.of(*each, single.target)
        for each, single in zip(prompts, singles, strict=True)
        if single.target.isascii() and single.target.strip()
    ]
    got = trace_facts(model, tokenizer, [Fact.of(*FACT, "nonsense"), *facts], kinds="hidden")
    assert (len(got.traces), len(got.unknown)) == (len(facts), 1)
    by_hand = [each.scores["hidden"][each.cloze.subject[-1]] - each.p_corrupt for each in got.traces]
    torch.testing.assert_close(
        got.effects["hidden"][got.labels.index("last subject token")], torch.stack(by_hand).mean(0)
    )
    assert list(map(list, token_groups(singles[0].cloze))) == [[3], [4], [5], [6], [7, 8, 9], [10]]
    with pytest.raises(MinillmError, match="knows none of the 1 facts"):
        trace_facts(model, tokenizer, [Fact.of(*FACT, "nonsense")])


@pytest.mark.parametrize(
    ("prompt", "subject", "target", "spelled"),
    [
        ("{} is in", "I", "Rome", " Rome"),
        ("{}位于", "埃菲尔铁塔", "罗马", "罗马"),
        ("เมืองกรุงเทพอยู่ในประเทศ", "กรุงเทพ", "ไทย", "ไทย"),
        ("ວຽງຈັນຢູ່ໃນປະເທດ", "ວຽງຈັນ", "ລາວ", "ລາວ"),
        ("ភ្នំពេញនៅក្នុងប្រទេស", "ភ្នំពេញ", "កម្ពុជា", "កម្ពុជា"),
        ("ꦱꦸꦫꦧꦪꦲꦤꦲꦶꦁ", "ꦱꦸꦫꦧꦪ", "ꦗꦮ", "ꦗꦮ"),
        ("{}의 수도는", "한국", "서울", " 서울"),
        ("The set {{}} or {x} is", "Ada", " empty", " empty"),
        ("Ada is big. {} is", "Ada", "here", " here"),
        ("Adam and Ada are ", "Ada", "here", " here"),
    ],
)
def test_awkward_subjects_and_targets(loaded, prompt, subject, target, spelled):
    cloze = encode(loaded[1], Fact.of(prompt, subject, target), start=256)
    assert loaded[1].decode(cloze.prompt[cloze.subject.start : cloze.subject.stop]) == subject
    assert loaded[1].decode(cloze.target) == spelled
    assert cloze.subject[-1] > 0
    assert trace(*loaded, prompt, subject, target, kinds="hidden", samples=1).effects["hidden"].abs().max() > 0


@pytest.mark.parametrize(
    ("prompt", "subject", "cause"),
    [
        ("Ada and Ada", "Ada", "2 times"),
        ("Adam is", "Ada", "as whole words"),
        ("{} {}", "Ada", "more than one"),
        ("A", " ", "empty"),
        ("{}" + " a" * 200, "Ada", "limit is 256"),
    ],
)
def test_a_missing_or_ambiguous_subject_is_refused(loaded, prompt, subject, cause):
    with pytest.raises(MinillmError, match=cause):
        trace(*loaded, prompt, subject)
