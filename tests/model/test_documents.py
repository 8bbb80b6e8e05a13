"""Documents' modes and shares, against transformers with given positions, a full mask and rewritten rows."""

from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
import transformers

import minillm
from minillm import MinillmError, Watch
from minillm.decoding import graphs, reply
from minillm.model import AttentionSpec, Documents
from minillm.model.attention import attend
from minillm.model.rescaling import Rescaler
from minillm_kernels import Layout, Segment
from tests.compare import assert_same_logits
from tests.tiny import random_ids, reference_model, write_checkpoint

PREFIX, SUFFIX = random_ids(5), random_ids(4, seed=1)
TEXTS = [random_ids(length, seed=length) for length in (7, 19, 3, 11)]
SHARES = [0.1, 0.6, 0.0, 0.3]
MODES = ["standard", "restart", "isolate", "parallel"]


class Arranged(list):
    """A prompt's ids, with the Documents to run it under."""

    def __init__(self, ids, documents):
        super().__init__(ids)
        self.documents = documents


def generate(model, prompt, **options):
    return minillm.generate(model, prompt, documents=getattr(prompt, "documents", None), **options)


def observe(model, prompt, watch):
    return minillm.observe(model, prompt, watch, documents=prompt.documents)


def arranged(texts=TEXTS, gap=0, **options):
    edges = accumulate(map(len, texts), initial=len(PREFIX))
    spans = [range(a, b - gap) for a, b in pairwise(edges)]
    return Arranged([*PREFIX, *(token for text in texts for token in text), *SUFFIX], Documents(spans, **options))


def rescaled(row, spans, shares):
    """The paper's formula, on whole rows [..., key]."""
    result, total = row.clone(), sum(row[..., span].sum(-1, keepdim=True) for span in spans)
    scale = total / sum(len(span) * share for span, share in zip(spans, shares, strict=True))
    for span, share in zip(spans, shares, strict=True):
        result[..., span] = row[..., span] * share / row[..., span].mean(-1, keepdim=True) * scale
    return result


def dense_logits(folder, prompt, reply):
    """The logits that give each token of the reply."""
    documents, ids = prompt.documents, prompt + reply[:-1]
    spans, positions, visible = documents.spans, torch.arange(len(ids)), torch.ones(len(ids), len(ids)).tril()
    start, end, longest = spans[0].start, spans[-1].stop, max(map(len, spans))
    for span in spans:
        if documents.mode in ("restart", "parallel"):
            positions[span] = start + torch.arange(len(span)) + (longest - len(span)) * (documents.align == "right")
            positions[end:] = start + longest + torch.arange(len(ids) - end)
        if documents.mode in ("isolate", "parallel"):
            visible[span, start : span.start] = 0

    def attention(module, q, k, v, mask, scaling, softcap=None, **_):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * scaling
        rows = ((softcap * (scores / softcap).tanh() if softcap else scores) + visible.log()).softmax(-1)
        if documents.shares and module.layer_idx >= module.config.num_hidden_layers / 2:
            rows[:, :, len(prompt) - 1 :] = rescaled(rows[:, :, len(prompt) - 1 :], spans, documents.shares)
        return (rows @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("dense", attention)
    reference = reference_model(folder)
    reference.set_attn_implementation("dense")
    return reference(torch.tensor([ids]), position_ids=positions[None]).logits[0, len(prompt) - 1 :]


@pytest.fixture
def run(monkeypatch):
    """Generate, and return the reply with the logits of each step."""
    steps, argmax = [], reply.argmax
    monkeypatch.setattr(reply, "argmax", lambda logits: steps.append(logits.clone()) or argmax(logits))

    def run(model, prompt, max_tokens=6, **options):
        steps.clear()
        return generate(model, prompt, max_tokens=max_tokens, drafts=False, **options).tokens, torch.cat(steps)

    return run


def test_the_worked_example_of_rescaling():
    row, documents = torch.tensor([0.4, 0.2, 0.1, 0.05, 0.25]), Documents([range(1, 3), range(3, 4)], shares=[1, 3])
    # One head whose scores are the row's logarithms, and whose values spell out the weights.
    q, keys, values = torch.eye(16)[None, :1], torch.zeros(1, 5, 16), torch.eye(16)[None, :5]
    keys[0, :, 0] = row.log()
    _, attention = attend(
        AttentionSpec(1.0, None), q, keys, values, Layout.of([Segment(0, 1, 0, 0, 5)], np.array([4])), 0
    )
    output = Rescaler(documents, range(1), range(1), np.arange(5)).output(attention)
    expected = pytest.approx([0.4, 0.093333, 0.046667, 0.21, 0.25], abs=1e-6)
    assert output[0, 0, :5].tolist() == expected
    assert rescaled(row, documents.spans, [0.25, 0.75]).tolist() == expected


@pytest.mark.parametrize("chunk", [1, 6, 768])
@pytest.mark.parametrize(
    "options",
    [
        *({"mode": mode} for mode in MODES[1:]),
        {"mode": "parallel", "align": "right"},
        {"shares": SHARES},
        {"shares": SHARES, "gap": 1},
        {"shares": SHARES, "mode": "parallel"},
    ],
    ids=str,
)
def test_logits_equal_the_dense_reference(tiny, tiny_folder, run, rows_per_pass, chunk, options):
    rows_per_pass(chunk)
    reply, logits = run(tiny, prompt := arranged(**options))
    assert_same_logits(logits, dense_logits(tiny_folder, prompt, reply))
    assert (logits[0] - run(tiny, list(prompt))[1][0]).abs().max() > 0.01


@pytest.mark.parametrize("mode", MODES)
def test_only_parallel_is_independent_of_order(tiny, run, mode):
    forward, backward = (run(tiny, arranged(texts, mode=mode), 1)[1] for texts in (TEXTS, TEXTS[::-1]))
    change = (forward - backward).abs().max()
    assert change < 1e-5 if mode == "parallel" else change > 0.01
    assert_same_logits(run(tiny, arranged(TEXTS[:1], mode=mode))[1], run(tiny, list(arranged(TEXTS[:1])))[1])


@pytest.mark.parametrize(("family", "layers"), [("llama", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_restart_is_independent_of_order_in_one_layer(tmp_path, run, family, layers):
    model = minillm.load_model(write_checkpoint(tmp_path, family, **{layers: 1}))
    assert_same_logits(*(run(model, arranged(texts, mode="restart"))[1] for texts in (TEXTS, TEXTS[::-1])))


def test_prompts_share_only_what_they_compute_alike(tiny, rows_per_pass):
    rows_per_pass(16)
    recut = [TEXTS[0], TEXTS[1][:4], TEXTS[1][4:] + TEXTS[2], TEXTS[3]]  # the same tokens
    prompts = [arranged(texts, mode=mode) for mode in MODES for texts in (TEXTS, recut, TEXTS[:3])]
    prompts += [arranged(mode="parallel", align="right"), arranged(shares=SHARES), arranged(shares=SHARES[::-1])]
    prompts.append(list(prompts[0]))
    documents = [getattr(prompt, "documents", None) for prompt in prompts]
    alone = [generate(tiny, prompt, max_tokens=12, drafts=False).tokens for prompt in prompts]
    assert len(set(map(tuple, alone))) > 10
    assert [each.tokens for each in minillm.generate_many(tiny, prompts, max_tokens=12, documents=documents)] == alone
    cache = tiny.new_cache()
    assert [generate(tiny, prompt, max_tokens=12, cache=cache).tokens for prompt in prompts] == alone


def test_drafted_rows_are_rescaled_too(tiny, monkeypatch):
    prompt = arranged(shares=SHARES)
    reply = generate(tiny, prompt, max_tokens=8, drafts=False).tokens
    monkeypatch.setattr("minillm.decoding.drafts.Drafter.guess", lambda self, limit: reply[:limit])
    assert generate(tiny, prompt, max_tokens=8).tokens == reply


@pytest.mark.parametrize(("options", "is_replayed"), [({"mode": "parallel"}, True), ({"shares": SHARES}, False)])
@pytest.mark.usefixtures("needs_graphs")
def test_modes_are_replayed_as_graphs_and_shares_are_not(tiny, tiny_folder, run, monkeypatch, options, is_replayed):
    replays, replay = [], graphs.Graph.run
    monkeypatch.setattr(graphs.Graph, "run", lambda *given: replays.append(1) or replay(*given))
    reply, logits = run(tiny, prompt := arranged(**options), max_tokens=10)
    assert len(replays) == 8 * is_replayed
    assert_same_logits(logits, dense_logits(tiny_folder, prompt, reply))


def test_an_isolated_document_is_seen_to_ignore_the_others(tiny):
    prompt = arranged(mode="isolate")
    first, second, *_ = prompt.documents.spans
    rows = observe(tiny, prompt, Watch(rows=[(1, 0)])).rows[1, 0]
    assert not rows[second][:, first].any()
    assert rows[-1].all()


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda model: Documents([range(2, 5), range(4, 6)]), "must not overlap"),
        (lambda model: Documents([range(2, 2)]), "each a range"),
        (lambda model: Documents([range(2)], mode="sorted"), "no mode 'sorted'"),
        (lambda model: Documents([range(2)], shares=[float("nan")]), "a share of 0 or more"),
        (lambda model: generate(model, Arranged([1, 2], Documents([range(2)]))), "before the prompt's last"),
        (lambda model: generate(model, arranged(shares=SHARES, rescale_from=3)), "from layer 3"),
        (lambda model: generate(model, arranged(shares=SHARES), watch=Watch(1)), "cannot read"),
        (lambda model: observe(model, arranged(mode="isolate"), Watch(spans={"a": range(2)})), "from after them"),
    ],
)
def test_what_cannot_be_done_is_refused(tiny, mistake, cause):
    with pytest.raises(MinillmError, match=cause):
        mistake(tiny)


@pytest.mark.parametrize("options", [{"mode": "parallel"}, {"shares": SHARES}])
def test_a_sliding_window_that_hides_documents_is_refused(tmp_path, options):
    model = minillm.load_model(write_checkpoint(tmp_path, "mistral", sliding_window=16))
    with pytest.raises(MinillmError, match="only the last 16 tokens"):
        generate(model, arranged(**options))
