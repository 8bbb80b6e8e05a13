from typing import get_args

import pytest
import torch
import transformers

import minillm
from minillm import MinillmError, Sampling, Watch
from minillm.hooks import Hook, Site, mask_heads
from tests.compare import assert_same_generation, assert_same_logits
from tests.tiny import FAMILIES, random_ids, reference_model, write_checkpoint

PROMPT = random_ids(40)
IDS = torch.tensor([PROMPT])
HEADS = [(2, 4), (1, 0), (2, 4)]
OPTIONS = {"max_tokens": 8, "sampling": Sampling.greedy(), "watch": Watch(top_k=2)}


def recorded(model, site, layer, hooks=()):
    seen = []
    model(IDS, hooks=[*hooks, Hook(site, lambda x, where: seen.append(x), [layer])])
    return seen[0].cpu()


def test_zero_equals_zeroing_the_heads_columns(tiny, tiny_folder):
    reference = reference_model(tiny_folder)
    for layer, head in HEADS:
        reference.model.layers[layer].self_attn.o_proj.weight[:, 16 * head : 16 * head + 16] = 0
    assert_same_logits(tiny(IDS, hooks=[mask_heads(HEADS, mode="zero")]), reference(IDS).logits)


def test_uniform_attends_evenly_and_leaves_the_group_alone(tiny):
    plain, masked = (minillm.observe(tiny, PROMPT, Watch(rows="all"), hooks=h) for h in ([], [mask_heads([(1, 0)])]))
    torch.testing.assert_close(masked.rows[1, 0], torch.ones(40, 40).tril() / torch.arange(1, 41)[:, None])
    assert torch.equal(masked.rows[1, 1], plain.rows[1, 1])


def test_mean_substitutes_the_given_output(tiny):
    means = torch.randn(3, 6, 16)
    expected = recorded(tiny, "heads", 1).index_copy(1, torch.tensor([0]), means[1, :1].expand(40, 1, 16))
    assert torch.equal(recorded(tiny, "heads", 1, [mask_heads(HEADS, "mean", means=means)]), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_site_of_every_family_reaches_the_logits(tmp_path, family):
    model = minillm.load_model(write_checkpoint(tmp_path, family))
    plain = model(IDS)
    for site in get_args(Site):
        if (family, site) == ("mixtral", "mlp_act"):
            with pytest.raises(MinillmError, match="mixture of experts"):
                model(IDS, hooks=[Hook(site, lambda x, where: x)])
            continue
        assert torch.equal(model(IDS, hooks=[Hook(site, lambda x, where: x.clone())]), plain)
        assert not torch.allclose(model(IDS, hooks=[Hook(site, lambda x, where: x.flip(-1), [0])]), plain, atol=1e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_mode_equals_dense_attention_in_every_family(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    model, reference = minillm.load_model(folder), reference_model(folder)
    means = torch.randn(2, model.config.n_heads, model.config.head_size)

    def attention(module, q, k, v, mask, scaling, softcap=None, sliding_window=None, **_):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        visible, scores = torch.ones(40, 40).tril().triu(1 - (sliding_window or 40)), q @ k.mT * scaling
        out = ((softcap * (scores / softcap).tanh() if softcap else scores) + visible.log()).softmax(-1) @ v
        if module.layer_idx == 0:
            even = visible @ v[0, 1] / visible.sum(-1, keepdim=True)
            out[0, 1] = {"uniform": even, "zero": 0, "mean": means[0, 1]}[mode]
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("masked", attention)
    reference.set_attn_implementation("masked")
    for mode in ("uniform", "zero", "mean"):
        hook = mask_heads([(0, 1)], mode, means=means if mode == "mean" else None)
        assert_same_logits(model(IDS, hooks=[hook]), reference(IDS).logits)


def test_resid_equals_transformers_hidden_state(tiny, tiny_folder):
    hidden = reference_model(tiny_folder)(IDS, output_hidden_states=True).hidden_states
    assert_same_logits(recorded(tiny, "resid", 1), hidden[2][0])


def test_decode_scope_begins_at_the_last_prompt_token(tiny):
    positions = []
    hook = Hook("resid", lambda x, where: positions.extend(where.positions.tolist()), [2], scope="decode")
    minillm.generate(tiny, PROMPT * 2, hooks=[hook], **OPTIONS)
    assert positions == list(range(79, 87))
    changed = (tiny(IDS, hooks=[mask_heads(HEADS, scope="decode")]) != tiny(IDS)).any(-1)
    assert changed[0].tolist() == [False] * 39 + [True]


@pytest.mark.parametrize("scope", ["all", "decode"])
@pytest.mark.parametrize("chunk", [1, 7])
def test_hooks_act_alike_in_chunks_and_on_a_used_cache(tiny, rows_per_pass, chunk, scope):
    hooks = [
        mask_heads(HEADS, scope=scope),
        Hook("k", lambda k, where: k * (where.positions % 3)[:, None, None], scope=scope),
    ]
    plain, hooked = (minillm.generate(tiny, PROMPT, hooks=h, **OPTIONS) for h in ([], hooks))
    assert plain.tokens != hooked.tokens
    rows_per_pass(chunk)
    cache = tiny.new_cache()
    for used, expected in [([], plain), (hooks, hooked), (hooks, hooked), ([], plain)]:
        assert_same_generation(minillm.generate(tiny, PROMPT, hooks=used, cache=cache, **OPTIONS), expected)


def test_gradients_equal_transformers(tiny, tiny_folder):
    delta, reference = torch.randn(48, requires_grad=True), reference_model(tiny_folder)
    at_token = (torch.arange(40) == 30)[:, None]
    reference.model.layers[0].mlp.register_forward_hook(lambda module, x, y: y + at_token * delta)
    (expected,) = torch.autograd.grad(reference(IDS).logits[0, -1, 7], delta)

    prefix = tiny.new_cache()
    tiny(IDS[:, :25], cache=prefix)
    hook = Hook("mlp_out", lambda x, where: x + (where.positions == 30)[:, None] * delta.to(x), [0])
    for _ in range(2):  # the cache must not hold on to the first graph
        (got,) = torch.autograd.grad(tiny(IDS[:, 25:], cache=prefix.fork(), hooks=[hook])[0, -1, 7], delta)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mask_heads([(0, 6)]), "no head 0-6"),
        (lambda: mask_heads(HEADS, mode="off"), "choose from uniform, zero, mean"),
        (lambda: mask_heads(HEADS, mode="mean"), "go together"),
        (lambda: mask_heads(HEADS, "mean", means=torch.zeros(3, 6)), r"must be \[3, 6, 16\]"),
        (lambda: Hook("pattern", print), "no hook site 'pattern'"),
        (lambda: Hook("resid", print, [3]), "no layer 3"),
        (lambda: Hook("resid", lambda x, where: x[0]), r"returned \[48\]"),
    ],
)
def test_a_hook_that_cannot_apply_is_refused(tiny, make, message):
    with pytest.raises(MinillmError, match=message):
        tiny(IDS, hooks=[make()])
