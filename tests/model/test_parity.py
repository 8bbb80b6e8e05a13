"""Every family and RoPE type against transformers in float32, past the window and the original context length."""

import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from minillm import Sampling, Watch, generate, generate_many, load_model, observe
from minillm.checkpoint import fingerprint, weights_fingerprint
from minillm.hooks import Hook
from tests.tiny import random_ids, reference_model, reference_reply, write_checkpoint

TRAINED, WINDOW, TOP_K = 24, 8, 4
LONG = {"short_factor": [1 + i / 4 for i in range(8)], "long_factor": [2.0 + 3 * i for i in range(8)]}


def rope(kind, length=4 * TRAINED, **settings):
    return {"rope_parameters": {"rope_type": kind, **settings}, "max_position_embeddings": length}


def yarn(**settings):
    return rope("yarn", factor=4.0, original_max_position_embeddings=TRAINED, **settings)


def longrope(share=1.0):
    factors = {key: values[: int(8 * share)] for key, values in LONG.items()}
    return rope("longrope", partial_rotary_factor=share, **factors) | {"original_max_position_embeddings": TRAINED}


CASES = {
    "llama": ("llama", {}),
    "llama with biases, tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama with one KV head and GELU": ("llama", {"num_key_value_heads": 1, "hidden_act": "gelu"}),
    "qwen2": ("qwen2", {"sliding_window": WINDOW, "use_sliding_window": False}),
    "qwen2 upper window": ("qwen2", {"sliding_window": WINDOW, "use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "qwen3 lower window": (
        "qwen3",
        {"sliding_window": WINDOW, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "mistral": ("mistral", {"sliding_window": WINDOW}),
    "mixtral": ("mixtral", {"sliding_window": WINDOW}),
    "phi3 partial": ("phi3", {"sliding_window": WINDOW, "partial_rotary_factor": 0.75}),
    "gpt2": ("gpt2", {}),
    "gpt2 scaled by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 56}),
    "gpt2 unscaled, ReLU": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    "gemma2": ("gemma2", {"sliding_window": WINDOW}),
    "gemma2 with heads of 256": ("gemma2", {"sliding_window": WINDOW, "head_dim": 256, "query_pre_attn_scalar": 200}),
    "gemma2 with biases, untied, no caps": (
        "gemma2",
        {"attention_bias": True, "tie_word_embeddings": False, "layer_types": ["full_attention", "sliding_attention"]}
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    ),
    "gemma3": ("gemma3_text", {"sliding_window": WINDOW, "num_hidden_layers": 4, "sliding_window_pattern": 3}),
    "gemma3 with a cap that it ignores": ("gemma3_text", {"attn_logit_softcapping": 1.0, "rope_scaling": None}),
    "gemma3 with windows only": ("gemma3_text", {"sliding_window": WINDOW, "sliding_window_pattern": 6}),
    "gemma3 with yarn and linear": (
        "gemma3_text",
        {"sliding_window": WINDOW, "rope_scaling": None}
        | {
            "rope_parameters": {
                "full_attention": yarn(truncate=False)["rope_parameters"],
                "sliding_attention": {"rope_type": "linear", "factor": 3.0},
            }
        },
    ),
    "gemma3 dynamic": (
        "gemma3_text",
        {"max_position_embeddings": TRAINED, "rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
    ),
    "gemma3 text tower": ("gemma3", {"sliding_window": WINDOW, "final_logit_softcapping": 2.0}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox sequential": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    "gpt_neox with yarn": ("gpt_neox", yarn() | {"hidden_act": "gelu_fast", "tie_word_embeddings": True}),
    "olmo2": ("olmo2", {}),
    "olmo2 with biases": ("olmo2", {"attention_bias": True, "num_key_value_heads": 6}),
    "linear": ("llama", rope("linear", TRAINED, factor=4.0)),
    "dynamic": ("llama", rope("dynamic", TRAINED, factor=4.0)),
    "llama3": (
        "llama",
        rope("llama3", factor=4.0, low_freq_factor=0.5, high_freq_factor=3.0, original_max_position_embeddings=TRAINED),
    ),
    "yarn": ("qwen2", yarn()),
    "yarn, every setting": ("llama", yarn(beta_fast=3, beta_slow=0.3, truncate=False, mscale=2.0, mscale_all_dim=0.5)),
    "yarn, given amplitude": ("qwen3", yarn(attention_factor=1.4)),
    "longrope": ("phi3", longrope()),
    "longrope partial": ("phi3", longrope(0.5)),
}
OF_OTHER_BLOCKS = ["gemma2", "gemma3 dynamic", "gpt_neox", "olmo2"]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda case: write_checkpoint(tmp_path_factory.mktemp("parity"), CASES[case][0], **CASES[case][1]))


@pytest.fixture(scope="module")
def expected_reply(folder_of):
    @cache
    def reply(case, ids, n_tokens=20):
        # A fresh model each time, as transformers' dynamic RoPE remembers earlier calls.
        out = reference_reply(reference_model(folder_of(case)), ids, n_tokens)
        n_keys = len(ids) + n_tokens - 1
        rows = [
            torch.stack([F.pad(maps[0, :, -1], (end - maps.shape[-1], n_keys - end)) for maps in layers])
            for end, layers in enumerate(out.attentions, len(ids))  # a windowed layer returns only its last keys
        ]
        return out.sequences[0, len(ids) :].tolist(), torch.cat(out.logits), torch.stack(rows)

    return reply


def assert_same_attention(seen, expected):
    """expected: [row, layer, head, key]"""
    rows = torch.stack(list(seen.rows.values()), dim=1).unflatten(1, expected.shape[1:3])
    torch.testing.assert_close(rows, expected, atol=1e-4, rtol=0)
    strongest = expected.topk(TOP_K).values
    torch.testing.assert_close(seen.top_weight, strongest, atol=1e-4, rtol=0)
    at_our_indices = expected.gather(-1, seen.top_index.clamp(min=0)) * (seen.top_index >= 0)
    torch.testing.assert_close(at_our_indices, strongest, atol=1e-4, rtol=0)


WATCH = Watch(top_k=TOP_K, rows="all")
GREEDY = {"sampling": Sampling.greedy(), "max_tokens": 20, "watch": WATCH}


@pytest.mark.parametrize("case", CASES)
def test_prefill(case, folder_of):
    model, reference = load_model(folder_of(case), device="cpu"), reference_model(folder_of(case))
    for length in (WINDOW - 1, WINDOW, WINDOW + 1, TRAINED, TRAINED + 1, 70):
        ids = torch.tensor([random_ids(length), random_ids(length, seed=1)])
        expected = reference(ids, output_attentions=True)
        torch.testing.assert_close(model(ids), expected.logits, atol=1e-3, rtol=0)
        maps = torch.stack(expected.attentions)[:, 0].permute(2, 0, 1, 3)
        assert_same_attention(observe(model, ids[0].tolist(), WATCH), maps)


@pytest.mark.parametrize("length", [TRAINED - 9, TRAINED + 9], ids=["crossing", "beyond"])
@pytest.mark.parametrize("case", CASES)
def test_cached_decoding(case, length, folder_of, expected_reply):
    model, ids = load_model(folder_of(case), device="cpu"), random_ids(length)
    tokens, logits, attention = expected_reply(case, tuple(ids))

    past = model.new_cache()
    ours = [model(torch.tensor([fed]), cache=past)[0, -1] for fed in [ids, *([token] for token in tokens[:-1])]]
    torch.testing.assert_close(torch.stack(ours), logits, atol=1e-3, rtol=0)
    for drafts in (False, True):
        out = generate(model, ids, drafts=drafts, **GREEDY)
        assert out.tokens == tokens
        assert_same_attention(out.attention, attention)


@pytest.mark.parametrize("case", ["llama", "mistral", "mixtral", "gpt2", "dynamic", "longrope", *OF_OTHER_BLOCKS])
def test_drafts_that_hold_and_drafts_that_fail(case, folder_of, expected_reply, monkeypatch):
    """A random model seldom repeats its prompt, so the guesses are planted: the true reply with one wrong token."""
    model, ids = load_model(folder_of(case), device="cpu"), random_ids(TRAINED - 9)
    tokens, _, attention = expected_reply(case, tuple(ids))
    guesses = [*tokens[:3], tokens[3] ^ 1, *tokens[4:]]
    accepted = []

    class Oracle:
        def __init__(self, prompt):
            self.done = 0

        def add(self, token):
            self.done += 1

        def guess(self, longest):
            return guesses[self.done : self.done + longest]

        def learn(self, n_accepted):
            accepted.append(n_accepted)

    monkeypatch.setattr("minillm.decoding.reply.Drafter", Oracle)
    out = generate(model, ids, **GREEDY)
    assert accepted[0] == 3
    assert accepted[1] > 3
    assert out.tokens == tokens
    assert_same_attention(out.attention, attention)


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(
    "case", ["llama", "qwen2 upper window", "mixtral", "gpt2", "yarn", "dynamic", "longrope", *OF_OTHER_BLOCKS]
)
def test_shared_prefixes_on_both_sides_of_the_trained_length(case, drafts, folder_of, expected_reply):
    trunk = random_ids(50)
    lengths = (TRAINED + 9, 10, TRAINED - 1, TRAINED, TRAINED + 1, TRAINED + 9, TRAINED + 20)
    prompts = [trunk[: length - 3] + random_ids(3, seed) for seed, length in enumerate(lengths)]
    outs = generate_many(
        load_model(folder_of(case), device="cpu"), prompts, drafts=drafts, **GREEDY | {"max_tokens": 8}
    )
    for ids, out in zip(prompts, outs, strict=True):
        tokens, _, attention = expected_reply(case, tuple(ids), 8)
        assert out.tokens == tokens
        assert_same_attention(out.attention, attention)


@pytest.mark.parametrize("case", ["linear", "dynamic", "llama3", "yarn", "longrope"])
def test_each_scaling_matters_to_these_models(case, folder_of):
    ids = torch.tensor([random_ids(70)])
    unscaled = {"rope_type": "linear", "factor": 1, "original_max_position_embeddings": 70}
    plain = load_model(folder_of(case), device="cpu", rope_scaling=unscaled)
    assert (plain(ids) - load_model(folder_of(case), device="cpu")(ids)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"query_pre_attn_scalar": 16}),
        ("gemma2", {"sliding_window": 99}),
        ("gemma3_text", {"rope_local_base_freq": 500.0}),
        ("gemma3_text", {"rope_scaling": None}),
        ("gpt_neox", {"use_parallel_residual": False}),
    ],
)
def test_each_setting_matters_to_these_models_and_to_their_digests(family, change, tmp_path):
    usual = load_model(write_checkpoint(tmp_path / "usual", family), device="cpu")
    changed = load_model(write_checkpoint(tmp_path / "changed", family, **change), device="cpu")
    assert (usual([random_ids(70)]) - changed([random_ids(70)])).abs().max() > 0.1
    assert weights_fingerprint(usual) == weights_fingerprint(changed)
    assert fingerprint(usual) != fingerprint(changed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemma_rounds_the_scale_of_its_embeddings(dtype, folder_of):
    ids, folder = torch.tensor(random_ids(9)), folder_of("gemma2")
    expected = reference_model(folder, dtype).get_input_embeddings()(ids)
    assert torch.equal(load_model(folder, dtype, "cpu").token_embed(ids).to(dtype), expected)


@pytest.mark.parametrize("case", ["linear", "dynamic", "llama3", "yarn"])
def test_angles_at_far_positions(case, folder_of):
    table, rotary = (
        load_model(folder_of(case), device="cpu").config.rope,
        reference_model(folder_of(case)).model.rotary_emb,
    )
    for length in range(1000, 131072, 7001):
        positions = torch.arange(length - 4, length)
        expected = torch.cat(rotary(torch.ones(1), positions[None])).transpose(0, 1)[..., : table.size // 2]
        torch.testing.assert_close(table.cos_sin(positions, table.table_for(length)), expected, atol=1e-6, rtol=0)


def test_greedy_keeps_the_checkpoints_repetition_penalty(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen2")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "repetition_penalty": 1.05}))
    model, reference, ids = load_model(folder, device="cpu"), reference_model(folder), random_ids(60)

    penalised = generate(model, ids, max_tokens=40, sampling=Sampling.of(model, temperature=0)).tokens
    plain = generate(model, ids, max_tokens=40, sampling=Sampling.greedy()).tokens
    assert penalised != plain
    assert ids + penalised == reference_reply(reference, ids, 40).sequences[0].tolist()
    assert ids + plain == reference_reply(reference, ids, 40, repetition_penalty=1.0).sequences[0].tolist()


def test_float16_scores_beyond_its_range(tmp_path):
    half = load_model(write_checkpoint(tmp_path, num_hidden_layers=1), "float16", "cpu")
    config, qkv = half.config, half.layers[0].attn.qkv.weight
    qkv[: (config.n_heads + config.n_kv_heads) * config.head_size] *= 100
    exact = load_model(tmp_path, "float32", "cpu")
    exact.load_state_dict(half.state_dict())
    ids, found = random_ids(20), {}
    keep = [Hook(site, lambda x, where, site=site: found.update({site: x.float()})) for site in ("q", "k")]

    ours, expected = observe(half, ids, WATCH, hooks=keep), observe(exact, ids, WATCH)
    assert (found["q"][:, 0] @ found["k"][:, 0].T).tril().abs().max() > 65504
    assert half(torch.tensor([ids])).isfinite().all()
    assert torch.equal(ours.top_index[..., 0], expected.top_index[..., 0])
    torch.testing.assert_close(ours.top_weight, expected.top_weight, atol=1e-3, rtol=0)
