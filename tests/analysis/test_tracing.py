"""Traces against plain hooks on transformers, a whole pass for each cell, under the same noise."""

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
from minillm.analysis.tracing.runs import Runs
from minillm.analysis.tracing.single import draw_noise, embedding_std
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
    runs = Runs(loaded[0], got.cloze, torch.randn(3, 3, 48))
    everywhere = runs.restored("resid", [range(9)], [range(layer, layer + 1) for layer in range(4)])
    assert everywhere[0].tolist() == pytest.approx([got.p_clean] * 4, rel=1e-4)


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
