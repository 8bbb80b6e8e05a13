"""Each analysis on each family, against whole runs of transformers with torch hooks."""

from dataclasses import replace
from functools import cache, partial
from typing import get_args

import pytest
import torch
import transformers

import minillm
from minillm import MinillmError, Sampling
from minillm.analysis import position, retrieval, rollout, rome, tracing
from minillm.analysis.facts import Fact
from minillm.analysis.options.retrieval import TrialOptions
from minillm.analysis.options.tracing import PatchSite
from minillm.analysis.position import methods
from minillm.analysis.retrieval import Example, HeadScores, Needle, ablation, labelled, outcomes
from minillm.analysis.rollout.explaining import WHY
from minillm.analysis.rome import editor
from minillm.analysis.rome.contexts import contexts
from minillm.analysis.sweep import Sweep
from tests.analysis import slow
from tests.analysis.test_explaining import reply_with
from tests.analysis.test_rollout import dense, top_only
from tests.checkpoint.tuning import tuned
from tests.model.test_documents import Arranged, dense_logits
from tests.tiny import FAMILIES, OTHER_BLOCKS, reference_model, write_checkpoint

N_LAYERS = 3
LAYERS = range(N_LAYERS)
SHORT_WINDOW, LONG_WINDOW, NO_WINDOW = 5, 70, 2048  # The first two cut through a fact's prompt, and through a needle.
NEEDLE = Needle("It is Zyx.", "What?", "Zyx")
# Gemma's rules: a start token, no system role, roles that alternate, and trimmed turns.
STRICT_TEMPLATE = (
    "<|endoftext|>{% for message in messages %}"
    "{% if message.role != loop.cycle('user', 'assistant') %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "<|im_start|>{{ loop.cycle('user', 'model') }}\n{{ message.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>model\n{% endif %}"
)
assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-4, check_dtype=False)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def write(family, **options):
        options["n_layer" if family == "gpt2" else "num_hidden_layers"] = N_LAYERS
        folder = write_checkpoint(tmp_path_factory.mktemp(family), family, tokenizer=True, **options)
        if family.startswith("gemma"):
            (folder / "chat_template.jinja").write_text(STRICT_TEMPLATE)
        return folder

    def folder_of(family, window):
        has_window = family.startswith("gemma") or family == "mistral"
        return write(family, **{"sliding_window": window} if has_window else {})

    return folder_of


@pytest.fixture(scope="module")
def load(folder_of):
    """Return our model, the tokenizer and transformers' model."""
    load_once = cache(lambda folder: (*minillm.load(folder, device="cpu"), reference_model(folder)))
    return lambda family, window: load_once(folder_of(family, window))


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


def calibrated_attention(reference, ids, queries, null_ids):
    """Return [layer, head, key]: the queries' mean attention before them, less that of the null question's tokens."""
    asked = slow.maps_of(reference, ids)[:, :, queries].mean(2)
    null = slow.maps_of(reference, null_ids)[:, :, queries.start :].mean(2)
    return asked[..., : queries.start] - null[..., : queries.start]


def sum_without_low_outliers(x):
    return (x * (x >= x.mean(-1, keepdim=True) - 2 * x.std(-1, keepdim=True))).sum(-1)


def test_the_scores_of_a_detection(family, load, monkeypatch):
    model, tokenizer, reference = load(family, LONG_WINDOW)
    letters = tokenizer.encode("ab")  # A random model that reads and writes only these seems to copy now and then.
    monkeypatch.setattr(outcomes, "reply_options", lambda *_: {"sampling": Sampling(temperature=0, among=letters)})
    plan = retrieval.build_trials(tokenizer, 2048, TrialOptions(needles=[NEEDLE], max_length=32, max_tokens=12))
    prompt = [letters[token % 2] for token in plan.trials[0].prompt_ids]
    span = range(len(prompt) - LONG_WINDOW, len(prompt) - 20)  # A window leaves it behind, a token each step.
    trial = replace(plan.trials[0], prompt_ids=prompt, span=span)
    (got,) = retrieval.run_trials(model, tokenizer, replace(plan, trials=[trial]), ["copy", "logit", "query"])

    reply = got.verdict.reply_ids
    ids, steps = prompt + reply[:-1], slice(len(prompt) - 1, None)
    logits, seen = slow.run(reference, [ids])
    assert reply == [letters[i] for i in logits[0, steps][:, letters].argmax(-1)]
    directions = slow.head_directions(reference, ids, ids[1:] + reply[-1:])
    for layer in LAYERS:
        rows = seen["weights", layer][0, :, steps]  # [head, step, key]
        assert_close(got.attention[layer], rows[..., span].sum(-1).mean(-1))
        for head, keys in enumerate(rows.argmax(-1).tolist()):
            copies = {key for key, token in zip(keys, reply, strict=True) if key in span and prompt[key] == token}
            assert got.scores["copy"][0, layer, head] == pytest.approx(len(copies) / len(span))
        values = seen["v", layer][0].repeat_interleave(len(rows) // model.config.n_kv_heads, 1)
        along = directions[layer, steps].unflatten(-1, (len(rows), -1))
        by_key = torch.einsum("hsk,shd,khd->shk", rows, along, values)
        inside, n_others = by_key[..., span].sum(-1), torch.arange(len(prompt), len(ids) + 1)[:, None] - len(span)
        assert_close(got.scores["logit"][:, layer], inside - len(span) / n_others * (by_key.sum(-1) - inside))
    assert got.scores["copy"].any()

    queries, keys = trial.focus
    weights = calibrated_attention(reference, prompt, queries, prompt[: queries.start] + trial.null_question)
    assert_close(got.scores["query"][0], sum_without_low_outliers(weights[..., keys]))


def test_labelled_detection(family, load):
    model, tokenizer, reference = load(family, 2 * LONG_WINDOW)
    example = Example("Who?", ["Bo is tall.", "Ada is in.", "Jo is out."], [0, 2])
    got = retrieval.detect_labelled(model, tokenizer, [example])
    asked, null = labelled._prompts(tokenizer, example, calibrate=True)
    weights = calibrated_attention(reference, asked.ids, asked.query("query"), null.ids)
    assert_close(got.scores, sum(sum_without_low_outliers(weights[..., asked.spans[i]]) for i in example.gold))


@pytest.mark.parametrize(("mode", "scope"), [("uniform", "decode"), ("zero", "all"), ("mean", "decode")])
@pytest.mark.parametrize("family", ["llama", "gpt2", *OTHER_BLOCKS])
def test_ablation(family, mode, scope, load, monkeypatch):
    model, tokenizer, reference = load(family, LONG_WINDOW)
    runs, replies = [], ablation._replies

    def keep_runs(model, tokenizer, trials, *more):
        found = list(replies(model, tokenizer, trials, *more))
        runs.append([(trials[index].prompt_ids, reply) for index, reply in sorted(found, key=lambda each: each[0])])
        return found

    monkeypatch.setattr(ablation, "_replies", keep_runs)
    used = [{"needle": "It was Bo.", "question": "Who?", "real_needle": "Bo"}]
    heads = HeadScores({(0, 1): 2.0, (1, 2): 1.0}, frozenset(), needles=used)
    options = {"needles": [NEEDLE], "max_length": 32, "lengths": 1, "max_tokens": 4}
    got = retrieval.ablate(model, tokenizer, heads, top=2, controls=1, mode=mode, scope=scope, **options)

    means = torch.zeros(N_LAYERS, model.config.n_heads, model.config.head_size)
    if mode == "mean":
        others = [(len(ids) - 1, slow.run(reference, [ids + reply.tokens[:-1]])[1]) for ids, reply in runs.pop(0)]
        means = [torch.cat([seen["heads", layer][0, first:] for first, seen in others]).mean(0) for layer in LAYERS]

    def mask(heads, first, site, layer, x):
        for head in (head for own, head in heads if own == layer):
            if site == "q" and mode == "uniform":
                x[0, first:, head] = 0
            elif site == "heads" and mode != "uniform":
                x[0, first:, head] = means[layer][head]

    found = [each for run in runs for each in run]
    for condition, (verdict,), (ids, reply) in zip(got.conditions, got.verdicts, found, strict=True):
        masking = partial(mask, condition.heads, len(ids) - 1 if scope == "decode" else 0)
        best = slow.run(reference, [ids + reply.tokens[:-1]], masking)[0][0, len(ids) - 1 :].log_softmax(-1).max(-1)
        assert verdict.reply_ids == best.indices.tolist()
        assert_close(reply.log_probs, best.values)
    assert torch.stack([reply.log_probs[0] for _, reply in found]).std() > 0.005


def test_rollout_and_the_viewers_maps(family, load):
    model, tokenizer, reference = load(family, SHORT_WINDOW)
    got = rollout.attend(
        model, tokenizer, "Who is it that sings?", max_tokens=4, every_row=True, heads=[(0, 1), (2, 0)]
    )
    n, maps = len(got.prompt_ids), slow.maps_of(reference, got.prompt_ids + got.reply_ids[:-1]).double()
    torch.testing.assert_close(got.rollout.shares, dense(maps, n), rtol=1e-3, atol=0)
    visible = (maps > 0).double()
    torch.testing.assert_close(got.rollout.baseline, dense(visible / visible.sum(-1, keepdim=True), n))
    assert_close(got.left_out, 1 - dense(top_only(maps, 4), n).sum(1))
    rows = maps[:, :, n - 1 :].permute(2, 0, 1, 3)  # [step, layer, head, key]
    assert_close(got.maps["rows"], rows)
    assert_close(got.maps["top_weight"], rows.topk(32).values)
    assert_close(got.maps["all_heads"], rows.mean((1, 2)))
    assert_close(got.maps["retrieval_heads"], (rows[:, 0, 1] + rows[:, 2, 0]) / 2)
    assert_close(got.maps["head_mass"][..., 2], rows[..., got.content].sum(-1))


def test_the_self_explanation_check(family, load, monkeypatch):
    model, tokenizer, reference = load(family, LONG_WINDOW)
    reply_with(monkeypatch, tokenizer, ["Ada."])
    (got,) = rollout.explain(model, tokenizer, " Who is it?\n").checks
    turns = [("user", " Who is it?\n"), ("assistant", "Ada."), ("user", WHY)]
    means = []
    for count in (1, 3):
        prompt = tokenizer.chat([{"role": role, "content": text} for role, text in turns[:count]])
        means.append(
            dense(slow.maps_of(reference, prompt.ids + tokenizer.encode("Ada")).double(), len(prompt.ids)).mean(0)
        )
    question = prompt.span("Who is it?" if family.startswith("gemma") else " Who is it?\n")
    p, q = (each[question] / each[question].sum() for each in means)
    ratio = means[1][question].sum() / means[1][prompt.span("Ada.")].sum()
    assert got.metrics[:2] == pytest.approx((float(q @ (q / p).log()), float(ratio)), rel=2e-3)


def test_every_kind_of_trace(family, load):
    model, tokenizer, reference = load(family, SHORT_WINDOW)
    got = tracing.trace(model, tokenizer, "So a Jo:(", "Jo", "x", kinds=list(tracing.KINDS), samples=2, window=2)
    ids, (target,), subject, _ = got.cloze
    _, clean = slow.run(reference, [ids])
    noise = torch.randn(2, 2, model.config.width, generator=torch.Generator().manual_seed(0))
    noise *= 3 * clean["embed", 0][0, subject].std()
    tokens = torch.arange(len(ids)).repeat(2)  # Row by row: each token under the first draw, then under the second.
    cells = torch.arange(len(tokens)), tokens

    def restored(places, held=(), part=slice(None)):
        def change(site, layer, x):
            if site == "embed":
                x[:, subject] += noise.repeat_interleave(len(ids), 0)
            elif (site, layer) in places:
                x[*cells, part] = clean[site, layer][0, tokens, part]
            elif (site, layer) in held:
                x[cells] = noisy[site, layer][cells]

        logits, seen = slow.run(reference, [ids] * len(tokens), change)
        return logits[:, -1].softmax(-1)[:, target].view(2, -1).mean(0), seen

    corrupt, noisy = restored([])
    for layer in LAYERS:
        window, above = (layer - 1, layer), LAYERS[layer + 1 :]
        expected = {
            "hidden": restored([("resid", layer)]),
            "mlp": restored([("mlp_out", each) for each in window]),
            "attn": restored([("attn_out", each) for each in window]),
            "severed-mlp": restored([("resid", layer)], [("mlp_out", each) for each in above]),
            "severed-attn": restored([("resid", layer)], [("attn_out", each) for each in above]),
        }
        for kind, (scores, _) in expected.items():
            assert_close(got.scores[kind][:, layer], scores, rtol=1e-4, atol=0)
    for layer, head, weight, effect, *_ in got.heads[:2]:
        assert weight == pytest.approx(
            float(top_only(clean["weights", layer], 4)[0, head, -1, subject].sum()), abs=1e-5
        )
        assert_close(corrupt[-1] + effect, restored([("heads", layer)], part=head)[0][-1], rtol=1e-4, atol=0)
    assert got.heads


def test_patching_at_every_site(family, load):
    model, tokenizer, reference = load(family, SHORT_WINDOW)
    clean, corrupt = tokenizer.encode("So Ada is ("), tokenizer.encode("So Bob is (")
    _, source = slow.run(reference, [clean])

    def metric(n_rows, change=lambda *_: None):
        logits = slow.run(reference, [corrupt] * n_rows, change)[0][:, -1]
        return logits[:, 7] - logits[:, 9]

    def patched(place):
        axis = 2 if place[0] in ("heads", "q", "k", "v") else 1
        n_parts = source[place].shape[axis]

        def change(site, layer, x):
            for row in range(n_parts) if (site, layer) == place else ():
                x.select(axis, row)[row] = source[place].select(axis, row)[0]

        return metric(n_parts, change)

    for site in get_args(PatchSite):
        patch = partial(tracing.patch, model, tokenizer, clean, corrupt, [7], [9], site)
        if (family, site) == ("mixtral", "mlp_act"):
            with pytest.raises(MinillmError, match="experts"):
                patch()
            continue
        expected = torch.stack([patched((site, layer)) for layer in LAYERS]) - metric(1)
        assert_close(patch().effects, expected)
        assert expected.abs().max() > 0.01


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text("".join(chr(33 + i * i % 89) for i in range(48)))
    return tmp_path / "corpus.txt"


def keys_of(reference, layer, clozes):
    """Return [cloze, MLP width]: the input of the down projection at each subject's last token."""
    runs = (slow.run(reference, [each.prompt[: each.subject.stop]])[1] for each in clozes)
    return torch.stack([seen["mlp_act", layer][0, -1] for seen in runs]).double()


def moment_of(reference, layer, ids):
    """Return C with the ridge that so short a corpus gets."""
    keys = slow.run(reference, [ids])[1]["mlp_act", layer][0].double()
    moment = keys.T @ keys / len(keys)
    return moment + 0.1 * moment.diagonal().mean() * torch.eye(len(moment))


def add_to_down(reference, layer, change):
    weight = slow.blocks_of(reference)[layer].down.weight
    weight += change.T if reference.config.model_type == "gpt2" else change


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *((family, "sequential") for family in ("llama", "phi3", "gpt2", "gemma3", *OTHER_BLOCKS)),
        *((family, "memit") for family in ("llama", "gpt2", "gpt_neox")),
    ],
)
def test_an_edit_follows_its_formula_and_transformers_reads_it_back(family, method, folder_of, corpus, monkeypatch):
    """The search for δ is given: test_rome.py checks its loss and gradient on every family."""
    folder = folder_of(family, SHORT_WINDOW)
    (model, tokenizer), reference = minillm.load(folder, device="cpu"), reference_model(folder)
    deltas, search = [], editor.search
    monkeypatch.setattr(editor, "search", lambda *given: deltas.append(search(*given)) or deltas[-1])
    monkeypatch.setattr(editor, "N_PREFIXES", 2)
    facts = [Fact.of("So {} is", "Ada", "x"), Fact.of("{} was", "Bob", "y")]
    own = editor.Editor(model, tokenizer, rome.Settings(method=method, corpus=corpus, steps=3), Sweep())
    clozes = [contexts(tokenizer, fact, own.prefixes[method == "memit" :], own.start) for fact in facts]
    moments = [moment_of(reference, layer, tokenizer.encode(corpus.read_text())) for layer in (0, 1)]

    def states():
        runs = (slow.run(reference, [bare.prompt[: bare.subject.stop]])[1] for bare, *_ in clozes)
        return torch.stack([seen["resid", 1][0, -1] for seen in runs]).double()

    if method == "memit":
        editor.Applied(model, own.memit(facts, range(2)))
        targets = states() + torch.stack([each.delta for each in deltas])
        for layer, moment in enumerate(moments):
            keys = torch.stack([keys_of(reference, layer, each).mean(0) for each in clozes])
            missing = (targets - states()) / (2 - layer)
            add_to_down(reference, layer, missing.T @ keys @ (2 * len(moment) * moment + keys.T @ keys).inverse())
    else:
        for fact, each in zip(facts, clozes, strict=True):
            editor.Applied(model, [own.rome(fact, 1)[0]])
            key = keys_of(reference, 1, each).mean(0)
            direction = moments[1].inverse() @ key
            add_to_down(reference, 1, deltas[-1].delta.double().outer(direction / (direction @ key)))

    minillm.save(model, corpus.parent / "saved")
    ids = torch.tensor([clozes[0][0].prompt])
    expected = reference(ids).logits
    assert_close(reference_model(corpus.parent / "saved")(ids).logits, expected, atol=1e-3)
    assert (reference_model(folder)(ids).logits - expected).abs().max() > 0.05


@pytest.mark.parametrize("family", ["gemma3_text", "olmo2"])
def test_an_edit_ignores_the_scale_that_a_norm_undoes(family, tmp_path):
    model, tokenizer = minillm.load(write_checkpoint(tmp_path, family, tokenizer=True, rms_norm_eps=1e-12))

    def losses(factor):
        model.layers[0].mlp.down.weight.mul_(factor)
        own = editor.Editor(model, tokenizer, rome.Settings(covariance="identity", steps=4), Sweep())
        return own.rome(Fact.of("So {}", "Ada", "x"), 0)[1].losses

    small, large = losses(2**-7), losses(2**14)
    assert small == pytest.approx(large, rel=1e-3)
    assert small[-1] < 0.95 * small[0]


def test_several_facts_are_saved_where_memit_is_refused(folder_of, command, tmp_path):
    (tmp_path / "facts.csv").write_text("prompt,subject,target\nSo {},Ada(,x\nSo {},Bob[,y\n")
    flags = ["--facts", "facts.csv", "--covariance", "identity", "--out", "out", "--save-model", "saved"]
    assert command("edit", "--model", folder_of("olmo2", NO_WINDOW), *flags) == 0
    assert minillm.load_result(tmp_path / "out").run["settings"]["method"] == "sequential"
    assert (tmp_path / "saved/model.safetensors").exists()


@pytest.mark.parametrize("method", ["calibrated", "restart", "parallel"])
@pytest.mark.parametrize("family", ["gpt2", *OTHER_BLOCKS])
def test_the_remedies_that_change_attention(family, method, load, folder_of, monkeypatch):
    model, tokenizer, reference = load(family, NO_WINDOW)
    runs, replies = [], methods.Experiment.replies

    def keep_run(experiment, name, prompts):
        return replies(experiment, name, prompts, lambda index, reply: runs.append((prompts[index], reply)))

    monkeypatch.setattr(methods.Experiment, "replies", keep_run)
    position.answer(model, tokenizer, "Who?", ["Bo is tall.", "Ada is in the mill.", "Jo."], method, max_tokens=3)
    ((prompt, reply),) = runs
    expected = dense_logits(folder_of(family, NO_WINDOW), Arranged(prompt.ids, prompt.documents), reply.tokens)
    assert_close(reply.log_probs, expected.log_softmax(-1).amax(-1))
    assert (expected[0] - reference(torch.tensor([prompt.ids])).logits[0, -1]).abs().max() > 0.01


def test_remedies_that_a_window_defeats_are_refused_before_any_work_or_left_out(load, passes, caplog):
    loaded = load("gemma2", LONG_WINDOW)[:2]
    study = partial(position.study, *loaded, task="kv", items=2, documents=3, positions=3, heads=[(1, 1)])
    for method in ("calibrated", "restart", "parallel"):
        with pytest.raises(MinillmError, match=f"{method}.* only the last 70 tokens"):
            study(methods=["query-aware", method])
        with pytest.raises(MinillmError, match="only the last 70 tokens"):
            position.answer(*loaded, "Who?", ["Bo is tall.", "Ada is in the mill."], method)
    assert not passes
    found = study(methods="all")
    assert list(found.replies) == ["plain", "query-aware", "pam", "calibrated-order", "head-order"]
    assert found.run["settings"]["methods"] == list(found.replies)[1:]
    assert caplog.text.count("is left out") == 3


def test_an_adapter_in_memory_gives_what_its_folder_gives(folder_of, tmp_path):
    base = folder_of("gemma3", LONG_WINDOW)
    (theirs := tuned(base)).save_pretrained(tmp_path)
    in_memory = minillm.load(theirs, tokenizer=transformers.AutoTokenizer.from_pretrained(base), device="cpu")
    on_disk, untuned = (minillm.load(folder, device="cpu") for folder in (tmp_path, base))
    trials = {"max_length": 32, "lengths": 1, "max_tokens": 4}
    for analysis in [
        lambda *loaded: retrieval.detect(*loaded, needles=[NEEDLE], scores="query", **trials).scores,
        lambda *loaded: rollout.attend(*loaded, "Who? ", max_tokens=2).rollout.shares,
        lambda *loaded: tracing.trace(*loaded, "So {} is", "Ada", "x", samples=1).scores["hidden"].log(),
        lambda *loaded: rome.make_edit(*loaded, "So {}", "Ada", "x", covariance="identity", steps=2).updates[0].right,
    ]:
        expected = analysis(*on_disk)
        assert_close(analysis(*in_memory), expected, atol=1e-6)
        assert (analysis(*untuned) - expected).abs().max() > 1e-3
