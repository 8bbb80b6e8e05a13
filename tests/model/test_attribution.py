"""Direct logit attribution: the parts add up to the logit, and each is what its head wrote."""

import pytest
import torch

import minillm
from minillm import MinillmError, Sampling, Watch
from minillm.hooks import SITES, Hook, mask_heads
from tests.compare import assert_same_logits
from tests.tiny import random_ids, reference_model, write_checkpoint

PROMPT, REPLY = random_ids(15), random_ids(6, 1)
CASES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3": ("qwen3", {}),
    "mixtral": ("mixtral", {}),
    "gpt2": ("gpt2", {}),
    "gemma2 with biases": ("gemma2", {"attention_bias": True, "sliding_window": 8}),
    "gpt_neox": ("gpt_neox", {}),
    "olmo2": ("olmo2", {}),
}
every_choice = pytest.mark.parametrize("choice", [True, 0, 41])


@pytest.fixture(scope="module", params=CASES)
def models(request, tmp_path_factory):
    family, settings = CASES[request.param]
    folder = write_checkpoint(tmp_path_factory.mktemp(family), family, **settings)
    return minillm.load_model(folder, device="cpu"), reference_model(folder)


def total(seen):
    others = seen.other_contributions
    written = seen.contribution[None].sum((-2, -1)) + others["mlp"].sum(-1) + others["embed"]
    return written + others["bias"] + others["cap"]


def logits_of(reference, prompt, reply, choice):
    logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
    return logits[range(len(reply)), reply if choice is True else choice]


@every_choice
@pytest.mark.parametrize(
    "sampling",
    [Sampling.greedy(), Sampling(temperature=3.0, seed=0), Sampling(temperature=0.0, among=[3, 4])],
    ids=["greedy", "sampled", "drafted"],
)
def test_the_parts_add_up_in_generate(sampling, choice, models):
    model, reference = models
    out = minillm.generate(model, PROMPT, max_tokens=16, sampling=sampling, watch=Watch(contribution=choice))
    assert_same_logits(total(out.attention), logits_of(reference, PROMPT, out.tokens, choice))


def test_the_parts_add_up_in_each_step_of_a_stream(models):
    model, reference = models
    steps = list(minillm.stream(model, PROMPT, max_tokens=6, watch=Watch(contribution=True)))
    got = torch.stack([total(step.attention) for step in steps])
    assert_same_logits(got, logits_of(reference, PROMPT, [step.token for step in steps], True))


@every_choice
def test_the_parts_add_up_in_observe(choice, models, rows_per_pass):
    model, reference = models
    rows_per_pass(6)
    logits = reference(torch.tensor([PROMPT])).logits[0]
    seen = minillm.observe(model, PROMPT, Watch(contribution=choice))
    assert_same_logits(total(seen), logits.amax(-1) if choice is True else logits[:, choice])


@every_choice
def test_the_parts_add_up_in_score(choice, models, rows_per_pass):
    model, reference = models
    rows_per_pass(4)
    scored = minillm.score(model, PROMPT, REPLY, watch=Watch(contribution=choice))
    assert_same_logits(total(scored.attention), logits_of(reference, PROMPT, REPLY, choice))


def test_each_prompt_of_a_batch_has_its_own_token(models):
    model, reference = models
    prompts, choices = [PROMPT, PROMPT[:9], REPLY], [41, True, 0]
    watches = [Watch(contribution=choice) for choice in choices]
    outs = minillm.generate_many(model, [*prompts, PROMPT], max_tokens=6, watch=[*watches, None])
    scores = minillm.score_many(model, [(prompt, REPLY) for prompt in prompts], watch=watches)
    for results in (outs[:-1], scores):
        for prompt, choice, result in zip(prompts, choices, results, strict=True):
            assert_same_logits(total(result.attention), logits_of(reference, prompt, result.tokens, choice))


@pytest.mark.parametrize("models", ["llama with biases", "qwen3", "mixtral", "gpt2"], indirect=True)
def test_a_head_contributes_what_it_wrote_through_the_final_norm(models):
    model, reference = models
    is_gpt2 = reference.config.model_type == "gpt2"
    norm = reference.transformer.ln_f if is_gpt2 else reference.model.norm
    out = reference.transformer.h[0].attn.c_proj if is_gpt2 else reference.model.layers[0].self_attn.o_proj
    given = {}

    def keep(module, inputs):
        given[module] = inputs[0][0]

    with norm.register_forward_pre_hook(keep), out.register_forward_pre_hook(keep):
        reference(torch.tensor([PROMPT]))

    def centred(x):
        return x - x.mean(-1, keepdim=True) if is_gpt2 else x

    by_head = (out.weight if is_gpt2 else out.weight.T).unflatten(0, (-1, 16))
    written = torch.einsum("thd,hdw->thw", given[out].unflatten(-1, (-1, 16)), by_head)
    divisor = (centred(given[norm]).square().mean(-1, keepdim=True) + 1e-3).sqrt()
    expected = centred(written) @ (norm.weight * reference.lm_head.weight[41]) / divisor
    assert_same_logits(minillm.observe(model, PROMPT, Watch(contribution=41)).contribution[None][:, 0], expected)


def test_spans_that_cover_the_keys_add_up_to_the_head(models):
    watch = Watch(spans={"early": range(6), "late": range(6, len(PROMPT))}, contribution=41)
    parts = minillm.observe(models[0], PROMPT, watch).contribution
    assert_same_logits(parts["early"] + parts["late"], parts[None])


def test_a_head_that_is_masked_contributes_nothing(models):
    model, mask = models[0], mask_heads([(1, 2)], "zero")
    seen = minillm.observe(model, PROMPT, Watch(contribution=41), hooks=mask)
    assert_same_logits(total(seen), model([PROMPT], hooks=mask)[0, :, 41])
    assert not seen.contribution[None][:, 1, 2].any()


def test_a_head_that_is_masked_contributes_nothing_from_any_span(tiny):
    watch = Watch(spans={"all": range(len(PROMPT))}, contribution=41)
    parts = minillm.observe(tiny, PROMPT, watch, hooks=mask_heads([(1, 2)], "zero")).contribution
    assert_same_logits(parts["all"], parts[None])


@pytest.mark.parametrize("token", [-1, 272])
def test_a_token_that_does_not_exist(token, tiny):
    with pytest.raises(MinillmError, match=f"no token {token}"):
        minillm.observe(tiny, PROMPT, Watch(contribution=token))


@pytest.mark.parametrize("site", SITES)
def test_the_parts_add_up_under_a_hook_at_any_site(models, site):
    model = models[0]
    if site == "mlp_act" and model.config.n_experts:
        pytest.skip("experts have no such site")
    hook = Hook(site, lambda x, where: x + 0.5)
    seen = minillm.observe(model, PROMPT, Watch(contribution=41), hooks=hook)
    assert_same_logits(total(seen) + seen.other_contributions["hooks"], model([PROMPT], hooks=hook)[0, :, 41])
