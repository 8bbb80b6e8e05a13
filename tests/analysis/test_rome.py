import json
from dataclasses import replace

import pytest
import torch

import minillm
from minillm import MinillmError, Sampling
from minillm.analysis import rome
from minillm.analysis.facts import Fact, Neighbour, read_facts
from minillm.analysis.rome import Edit, Settings, editor, evaluation, statistics
from minillm.analysis.rome import editing as editing_module
from minillm.analysis.rome.contexts import contexts, essence
from minillm.analysis.rome.editor import Editor, least_squares, rank_one
from minillm.analysis.rome.edits import Applied, Update
from minillm.analysis.rome.probes import probes_of, read
from minillm.analysis.rome.value import Objective
from minillm.analysis.sweep import Sweep
from minillm.checkpoint import fingerprint
from tests.tiny import OTHER_BLOCKS, PLAIN_BLOCKS, reference_model, write_checkpoint

FACT = "So {}", "Ada(", "x"  # A random model carries little from token to token, so the subject comes last.


@pytest.fixture
def loaded(editable):
    return minillm.load(editable)


def next_token(model, tokenizer, text="So Ada("):
    reply = minillm.generate(model, tokenizer.encode(text), max_tokens=8, sampling=Sampling.greedy(), drafts=False)
    return tokenizer.decode(reply.tokens[:1])


def scores_of(model, tokenizer, fact):
    readings = read(model, tokenizer, probes_of(fact))
    return evaluation.score(probes_of(fact), readings, readings)


def test_the_worked_example_and_memit_against_its_formula():
    key, residual = torch.tensor([1.0, 2]).double(), torch.tensor([2.0, -4]).double()
    _, left, right = rank_one(0, key, key / torch.tensor([1, 4]), residual)
    assert (left @ right).tolist() == [[1, 0.5], [-2, -1]]
    keys, residuals, root = (torch.randn(shape).double() for shape in [(3, 5), (3, 4), (5, 5)])
    moment = root @ root.T
    _, left, right = least_squares(0, keys, keys @ moment.inverse(), residuals, 7.0)
    torch.testing.assert_close(left @ right, (residuals.T @ keys @ (7 * moment + keys.T @ keys).inverse()).float())


@pytest.mark.parametrize("family", [family for family in (*PLAIN_BLOCKS, *OTHER_BLOCKS) if family != "mixtral"])
def test_the_loss_and_its_gradient_equal_transformers(tmp_path, family):
    folder = write_checkpoint(tmp_path, family, tokenizer=True)
    (model, tokenizer), reference, fact = minillm.load(folder), reference_model(folder), Fact.of("{} is", "Ada", "xy")
    clozes, plain = contexts(tokenizer, fact, ["So. ", "And then. "], 256), essence(tokenizer, fact, 256)
    delta = torch.randn(model.config.width, generator=torch.Generator().manual_seed(0)).requires_grad_()
    mlp, values = (reference.transformer.h if family == "gpt2" else reference.base_model.layers)[0].mlp, []

    def run(cloze, ids, change):
        at_subject = (torch.arange(len(ids)) == cloze.subject[-1])[:, None]
        with mlp.register_forward_hook(
            lambda _, x, y: values.append(y[0, cloze.subject[-1]]) or y + at_subject * change
        ):
            return reference(torch.tensor([ids])).logits[0].log_softmax(-1)

    nll = sum(-run(each, each.ids, delta)[range(-3, 0), each.target].mean() for each in clozes) / 3
    edited, unedited = (run(plain, plain.prompt, change)[plain.subject[-1]] for change in (delta, 0))
    settings = Settings()
    expected = nll + settings.kl_factor * (edited.exp() * (edited - unedited)).sum()
    unit = values[0].square().mean().sqrt() if model.config.norm_after else 1
    expected = expected + settings.weight_decay * (delta / unit).norm() / (values[0] / unit).norm() ** 2
    objective = Objective(model, clozes, plain, 0, "mlp_out", settings)
    got = objective(delta.to(objective.state.device)).cpu()
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, delta) for loss in (got, expected)), rtol=1e-3, atol=1e-6)


def test_statistics_are_the_keys_second_moment_and_are_cached_by_their_inputs(
    loaded, editable, tmp_path, monkeypatch, caplog
):
    (corpus := tmp_path / "corpus.txt").write_text(text := "".join(chr(33 + i * i % 89) for i in range(48)))
    reference, keys = reference_model(editable), []
    reference.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, x, y: keys.append(x[0][0].double()))
    reference(torch.tensor([loaded[1].encode(text)]))
    moment, probe = keys[0].T @ keys[0] / 48, torch.ones(1, 80).double()

    def solved(layer=1):
        own = Editor(*loaded, Settings(corpus=corpus), Sweep()).statistics
        own.prepare([layer])
        return own.solve(layer, probe)

    expected = probe @ (moment + 0.1 * moment.trace() / 80 * torch.eye(80)).inverse()
    torch.testing.assert_close(solved(), expected, rtol=1e-3, atol=1e-4)
    assert "rest on 48 tokens" in caplog.text
    monkeypatch.setattr(statistics.Statistics, "_measure", lambda *_: 1 / 0)
    torch.testing.assert_close(solved(), expected, rtol=1e-3, atol=1e-4)
    for change in (lambda: solved(2), lambda: corpus.write_text("other") and solved()):
        with pytest.raises(ZeroDivisionError):
            change()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_edit_is_a_value(editable, tmp_path, dtype):
    model, tokenizer = minillm.load(editable, dtype)
    original, before = fingerprint(model), next_token(model, tokenizer)
    editing = rome.edit(model, tokenizer, *FACT)
    _, unedited, after = editing.readings()[0]
    assert (fingerprint(model), after.text[0], unedited.is_greedy) == (original, "x", False)
    assert editing.attempts[0].fit["miss"] < (1e-5 if dtype == "float32" else 0.02)
    editing.edit.save(tmp_path / "edit.safetensors")
    with pytest.raises(KeyError), editing.edit.apply(model):  # noqa: PT012
        edited = fingerprint(model)
        raise KeyError
    assert (fingerprint(model), next_token(model, tokenizer)) == (original, before)

    Edit.load(tmp_path).apply(model)
    assert (fingerprint(model), next_token(model, tokenizer)) == (edited, "x")
    with pytest.raises(MinillmError, match="made for other weights"):
        editing.edit.apply(model)
    editing.edit.apply(minillm.load_model(editable, "float32"))


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [("{} is (", "I"), ("{}位于", "塔"), ("a {{}} (", "Jo"), ("(({}", "Eve("), ("เมืองเลยอยู่ใน", "เลย")],
)
def test_awkward_subjects_are_edited_like_any_other(talker, prompt, subject):
    editing = rome.edit(*minillm.load(talker), prompt, subject, "x")
    fit = editing.attempts[0].fit
    assert fit["start_token_added"] == (subject == "I")
    assert fit["losses"][-1] < fit["losses"][0]
    assert fit["miss"] < 1e-5


@pytest.mark.hub
def test_a_real_model_says_the_new_fact_even_of_a_subject_that_is_its_first_token():
    model, tokenizer = minillm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    editing = rome.edit(model, tokenizer, "{} is the capital of", "Paris", "Peru", corpus_tokens=4000)
    _, before, after = editing.readings()[0]
    assert (before.text.split()[0][:6], after.starts_with_target) == ("France", True)
    assert editing.attempts[0].fit["start_token_added"]
    assert editing.perplexity_after < 1.05 * editing.perplexity_before


@pytest.mark.parametrize("method", ["rome", "sequential", "memit"])
def test_several_facts(loaded, method):
    facts = [
        Fact.of("So {}", subject, target, original="q")
        for subject, target in [("Ada(", "x"), ("Bob[", "y"), ("Eve/", "z")]
    ]
    editing = rome.edit_facts(*loaded, facts, method=method, layer=1, memit_weight=0.01, clamp=8)
    assert editing.means["after"]["efficacy"].mean == 100 > editing.means["before"]["efficacy"].mean
    assert (editing.edit is None) == (method == "rome")
    if editing.edit:
        with editing.edit.apply(loaded[0]):
            margins = [scores_of(*loaded, fact).efficacy_margin for fact in facts]
        assert margins == pytest.approx([scores["efficacy_margin"] for scores in editing.scores["after"]], abs=1e-3)


@pytest.mark.parametrize(("size", "cause"), [(torch.nan, "not finite"), (1e3, "perplexity rose")])
def test_a_ruinous_update_is_rolled_back_and_named(loaded, tmp_path, monkeypatch, size, cause):
    sound, sizes = editor.rank_one, iter([1, size, 1])
    monkeypatch.setattr(editor, "rank_one", lambda *given: sound(*given[:3], given[3] * next(sizes)))
    monkeypatch.setenv("MINILLM_CACHE", str(tmp_path))

    def perplexity(model, tokenizer):
        """A random model's own perplexity could not get much worse, so the size of the weights stands for it."""
        evaluation.perplexity(model, tokenizer)
        return float(model.layers[1].mlp.down.weight.norm().clamp(min=50))

    monkeypatch.setattr(editing_module, "perplexity", perplexity)
    facts = [Fact.of("{} (", subject, "x") for subject in ("Ada", "Bob", "Eve")]
    editing = rome.edit_facts(*loaded, facts, method="sequential", layer=1, steps=3)
    (reason,) = editing.rolled_back
    assert reason.startswith("'Bob (' → 'x'")
    assert cause in reason
    assert len(editing.edit.updates) == 2


def test_auto_takes_the_best_of_the_layers_that_it_tried(loaded):
    editing = rome.edit(*loaded, *FACT, layer="auto", steps=3)
    assert list(editing.layer_quality) == [0, 1, 2]
    assert editing.layer_quality[editing.layers[0]] == max(editing.layer_quality.values())


def test_scores_compare_mean_log_probabilities(loaded, editable):
    reference, tokenizer = reference_model(editable), loaded[1]

    def probability(prompt, answer):
        ids, n = tokenizer.encode(f"{prompt} {answer}"), len(answer) + 1
        return reference(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)[range(-n, 0), ids[-n:]].mean().exp().item()

    fact = replace(
        Fact.of("{} is", "Ada", "new"), original="older", paraphrases=("So Ada was",), neighbours=("Bo is", "Jo is")
    )
    gaps = [100 * (probability(p, "new") - probability(p, "older")) for p in ("Ada is", "So Ada was", "Bo is", "Jo is")]
    wins = 100 * (gaps[0] > 0), 100 * (gaps[1] > 0), 50 * sum(gap < 0 for gap in gaps[2:])
    assert scores_of(*loaded, fact)[:6] == pytest.approx((*wins, gaps[0], gaps[1], -sum(gaps[2:]) / 2), abs=1e-4)
    own = replace(fact, neighbours=(Neighbour("Bo is", "tall"), "Jo is"))
    own_gap = 100 * (probability("Bo is", "tall") - probability("Bo is", "new"))
    assert scores_of(*loaded, own).neighbourhood_margin == pytest.approx((own_gap - gaps[3]) / 2, abs=1e-4)
    assert evaluation.fluency("a a a a a") == 0
    assert evaluation.fluency("a b c d e") == pytest.approx(100 * (2 + 2 * 1.5849625) / 3)


def test_every_layout_of_a_file_gives_the_same_fact(tmp_path):
    expected = replace(
        Fact.of("{} is in", "Ada", "Rome"), original="Oslo", paraphrases=("Ada lives in",), neighbours=("Bo is in",)
    )
    request = {"prompt": "{} is in", "subject": "Ada", "target_new": {"str": "Rome"}, "target_true": {"str": "Oslo"}}
    flat = {"prompt": "Ada is in", "subject": "Ada", "target_new": "Rome", "ground_truth": "Oslo"}
    files = {
        "full.json": json.dumps(
            [
                {
                    "requested_rewrite": request,
                    "paraphrase_prompts": ["Ada lives in"],
                    "neighborhood_prompts": ["Bo is in"],
                }
            ]
        ),
        "flat.jsonl": json.dumps(flat | {"rephrase_prompt": "Ada lives in", "locality_prompt": "Bo is in"}),
        "mine.csv": "\ufeffMy facts\r\nPrompt;Subject;Target;Original;Paraphrase;Neighbour\r\n"
        "{}\xa0is in;Ada;Rome;Oslo;{} lives in;Bo is in\r\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert read_facts(tmp_path / name, "edit") == [expected]
    assert read_facts(tmp_path / "flat.jsonl", "trace")[0].target == "Oslo"


def test_what_cannot_work_is_refused(loaded, tmp_path):
    clash = [Fact.of(*FACT), Fact.of(*FACT[:2], "y")]
    (tmp_path / "junk").write_text("junk")
    normed = write_checkpoint(tmp_path / "normed", "olmo2", tokenizer=True)
    for mistake, cause in [
        (lambda: rome.edit(*minillm.load(write_checkpoint(tmp_path, "mixtral", tokenizer=True)), *FACT), "experts"),
        (lambda: rome.edit(*minillm.load(normed), *FACT, method="memit"), "normalises their outputs"),
        (lambda: rome.edit(*loaded, "{} is", "Ada", "x", layer=3), "is the last"),
        (lambda: rome.edit(*loaded, *FACT, layer=4), "from 0 to 3"),
        (lambda: rome.edit_facts(*loaded, clash, method="memit"), "cannot hold both"),
        (lambda: Edit.load(tmp_path / "junk"), "not an edit"),
        (lambda: Edit.load(tmp_path / "model.safetensors"), "not an edit"),
    ]:
        with pytest.raises(MinillmError, match=cause):
            mistake()


def test_updates_that_fail_halfway_leave_no_trace(loaded):
    original = fingerprint(loaded[0])
    with pytest.raises(RuntimeError):
        Applied(
            loaded[0], [Update(0, torch.ones(48, 1), torch.ones(1, 80)), Update(1, torch.ones(2, 1), torch.ones(1, 2))]
        )
    assert fingerprint(loaded[0]) == original
