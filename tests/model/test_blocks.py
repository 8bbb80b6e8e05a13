"""Caps, RoPE by layer, norms after a sublayer and parallel blocks, in all that reads, changes or rebuilds a pass.

The yardstick is transformers. The prompt is longer than the windows of the tiny Gemmas.
"""

from types import SimpleNamespace

import pytest
import torch
import transformers

import minillm
from minillm import Documents, Focus, SinkCache, Watch
from minillm.hooks import SITES, Hook
from tests.compare import assert_same_logits
from tests.model.test_documents import SHARES, arranged, dense_logits
from tests.tiny import OTHER_BLOCKS, random_ids, reference_model, write_checkpoint

IDS = random_ids(40)


@pytest.fixture(scope="module", params=OTHER_BLOCKS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(family), family, num_hidden_layers=3)


@pytest.fixture(scope="module")
def model(folder):
    return minillm.load_model(folder)


@pytest.fixture(scope="module")
def reference(folder):
    return reference_model(folder)


@pytest.fixture(scope="module")
def maps(reference):
    """[layer, head, query, key]"""
    return torch.cat(reference(torch.tensor([IDS]), output_attentions=True).attentions)


def modules_of(block):
    """Return a transformers block's two output projections, and the last modules of its attention and its MLP."""
    if isinstance(block, transformers.GPTNeoXLayer):
        out, down = block.attention.dense, block.mlp.dense_4h_to_h
        return SimpleNamespace(out=out, down=down, attn_end=out, mlp_end=down)
    ends = {"attn_end": block.post_attention_layernorm, "mlp_end": block.post_feedforward_layernorm}
    return SimpleNamespace(out=block.self_attn.o_proj, down=block.mlp.down_proj, **ends)


@pytest.fixture(scope="module")
def traced(reference):
    """The input and the output of each of transformers' modules."""
    given, made = {}, {}

    def keep(module, inputs, output):
        if inputs and isinstance(output, torch.Tensor):
            given[module], made[module] = inputs[0][0], output[0]

    handles = [module.register_forward_hook(keep) for module in reference.modules()]
    reference(torch.tensor([IDS]))
    for handle in handles:
        handle.remove()
    return given, made


def test_each_site_is_what_the_docs_say(model, reference, traced):
    (given, made), run = traced, minillm.record(model, IDS, sites=SITES)
    assert_same_logits(run["embed", 0], made[reference.get_input_embeddings()])
    for layer, block in enumerate(reference.base_model.layers):
        parts = modules_of(block)
        expected = {
            "resid_pre": given[block],
            "heads": given[parts.out].unflatten(-1, (-1, 16)),
            "attn_out": made[parts.attn_end],
            "resid_mid": given[block] + made[parts.attn_end],
            "mlp_act": given[parts.down],
            "mlp_out": made[parts.mlp_end],
            "resid": made[block],
        }
        for site, x in expected.items():
            assert_same_logits(run[site, layer], x)


def test_only_a_parallel_mlp_does_not_read_resid_mid(model):
    hook = Hook("resid_mid", lambda x, where: x.roll(1, -1), layers=1)
    plain, changed = (minillm.record(model, IDS, sites=["mlp_out", "resid"], hooks=hooks) for hooks in ((), hook))
    assert torch.equal(plain["mlp_out", 1], changed["mlp_out", 1]) == model.config.parallel
    assert not torch.allclose(plain["resid", 1], changed["resid", 1], atol=0.1)


def test_the_lens_is_the_model_cut_off_at_that_layer(model, folder):
    cut = reference_model(folder)
    del cut.base_model.layers[2:]
    assert_same_logits(minillm.record(model, IDS).lens(1), cut(torch.tensor([IDS])).logits[0])


@pytest.mark.parametrize("site", SITES)
def test_a_rerun_equals_a_whole_run(model, site):
    hook = Hook(site, lambda x, where: x.roll(1, -1), layers=0 if site == "embed" else 1, tokens=[30, 31])
    assert_same_logits(minillm.record(model, IDS, sites=SITES).rerun(hook), model([IDS], hooks=hook)[0])


def test_gradients_equal_transformers(model, reference):
    ours = torch.zeros(48, device=model.device, requires_grad=True)
    model([IDS], hooks=Hook("mlp_out", lambda x, where: x + ours, layers=0))[0, -1, 41].backward()
    theirs = torch.zeros(48, requires_grad=True)
    with modules_of(reference.base_model.layers[0]).mlp_end.register_forward_hook(lambda module, x, y: y + theirs):
        reference(torch.tensor([IDS])).logits[0, -1, 41].backward()
    assert (ours.grad.cpu() - theirs.grad).norm() < 1e-4 * theirs.grad.norm()


def test_spans_and_a_focus(model, maps):
    watch = Watch(spans={"some": range(3, 25)}, focus=Focus(range(20, 40), range(5, 30)))
    seen = minillm.observe(model, IDS, watch)
    torch.testing.assert_close(seen.mass["some"], maps[..., 3:25].sum(-1).permute(2, 0, 1), rtol=0, atol=1e-5)
    torch.testing.assert_close(seen.focus, maps[:, :, 20:40, 5:30].mean(2), rtol=0, atol=1e-5)


def test_a_rollout_step_of_a_record(model, maps):
    run = minillm.record(model, IDS, attention=True)
    for layer, expected in enumerate(maps.mean(1)):
        got = run.attention(layer).rollout_step(torch.eye(len(IDS), device=model.device))
        torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=1e-5)


def test_a_head_contributes_what_it_wrote_through_every_norm(family, model, reference, traced):
    given, made = traced

    def linear_part(norm, written):
        """Apply a norm to parts [token, part, W] of its input, with the divisor that the whole input had."""
        whole = given[norm][:, None]
        if family == "gpt_neox":
            written, whole = (x - x.mean(-1, keepdim=True) for x in (written, whole))
        return written * (norm.weight + family.startswith("gemma")) / (whole.square().mean(-1, True) + 1e-3).sqrt()

    seen = minillm.observe(model, IDS, Watch(contribution=41))
    decoder, head = reference.base_model, reference.get_output_embeddings()
    for layer, parts in enumerate(map(modules_of, decoder.layers)):
        by_head = parts.out.weight.T.unflatten(0, (-1, 16))
        written = torch.einsum("thd,hdw->thw", given[parts.out].unflatten(-1, (-1, 16)), by_head)
        written = written if family == "gpt_neox" else linear_part(parts.attn_end, written)
        expected = linear_part(decoder.final_layer_norm if family == "gpt_neox" else decoder.norm, written)
        assert_same_logits(seen.contribution[None][:, layer], expected @ head.weight[41])
    taken_off = reference(torch.tensor([IDS])).logits[0, :, 41] - made[head][:, 41]
    assert_same_logits(seen.other_contributions["cap"], taken_off)
    assert (taken_off.abs().max() > 0.01) == family.startswith("gemma")


@pytest.mark.parametrize("options", [{"mode": "parallel"}, {"mode": "restart"}, {"shares": SHARES}], ids=str)
def test_documents(family, options, tmp_path):
    folder = write_checkpoint(tmp_path, family, **({"sliding_window": 99} if family.startswith("gemma") else {}))
    prompt, reply = arranged(**options), random_ids(5, 2)
    scored = minillm.score(minillm.load_model(folder), prompt, reply, documents=prompt.documents)
    assert_same_logits(scored.log_probs, dense_logits(folder, prompt, reply).log_softmax(-1)[range(5), reply])


def test_documents_out_of_a_window_are_refused(tmp_path):
    model = minillm.load_model(write_checkpoint(tmp_path, "gemma2"))
    with pytest.raises(minillm.MinillmError, match="only the last 24 tokens"):
        minillm.generate(model, IDS, documents=Documents([range(1, 5), range(5, 9)], "restart"))


@pytest.mark.parametrize("layer", [0, 1])
def test_sinks_turn_by_each_layers_own_rope(family, layer, tmp_path):
    """With attention in one layer alone, no key depends on an evicted token."""
    model = minillm.load_model(write_checkpoint(tmp_path, family))
    model.layers[1 - layer].attn.out.weight.zero_()
    cache = SinkCache(model, 3, 7)
    for token in IDS[:20]:
        got = model([[token]], cache=cache)[0, -1]
    assert cache.n_evicted == 9
    assert_same_logits(got, model([cache.tokens])[0, -1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_near_as_transformers(folder, reference, dtype):
    exact = reference(torch.tensor([IDS])).logits
    theirs = reference_model(folder, dtype)(torch.tensor([IDS])).logits
    assert (minillm.load_model(folder, dtype)([IDS]).cpu() - exact).norm() <= (theirs - exact).norm()


def test_a_norm_after_a_sublayer_may_pass_the_range_of_float16(tmp_path):
    """Gemma 3's do. What they give goes to the residual stream, which is float32."""
    model = minillm.load_model(write_checkpoint(tmp_path, "gemma3_text"), "float16")
    model.layers[0].mlp.out_norm.weight.fill_(60_000)
    assert 65_504 < minillm.record(model, IDS, sites="mlp_out")["mlp_out", 0].abs().max() < torch.inf
