import json
from contextlib import suppress

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from minillm import MinillmError
from minillm.checkpoint.config import config_as_json, parse_config, read_generation_defaults
from minillm.checkpoint.families import FAMILIES, TEXT_TOWERS
from minillm.model import Transformer
from minillm.model.rope import LinearRope, Llama3Rope, LongRope, YarnRope

SIZES = {
    "vocab_size": 100,
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
}
LLAMA = {"model_type": "llama", **SIZES}
QWEN = {"model_type": "qwen2", **SIZES}
GPT2 = {"model_type": "gpt2", "vocab_size": 100, "n_embd": 32, "n_layer": 2, "n_head": 4}
TRAINED = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, TRAINED: 512}
FACTORS = {"short_factor": [1, 1, 2, 3], "long_factor": [2, 3, 4, 5]}


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"gpt2"}))
def test_missing_keys_take_the_defaults_of_transformers(family):
    sizes = SIZES | {"hidden_size": 512, "num_hidden_layers": 7}
    theirs = transformers.AutoConfig.for_model(family, **sizes)
    assert parse_config({"model_type": family, **sizes}) == parse_config(theirs.to_dict())


def test_gpt2_defaults_are_those_of_transformers():
    assert parse_config(GPT2) == parse_config(transformers.AutoConfig.for_model(**GPT2).to_dict())


def test_null_is_not_a_missing_key():
    mistral = {"model_type": "mistral", **SIZES}
    nulled = parse_config(mistral | {"sliding_window": None, "num_key_value_heads": None})
    assert (parse_config(mistral).windows[0], parse_config(mistral).n_kv_heads) == (4096, 8)
    assert (nulled.windows[0], nulled.n_kv_heads) == (None, 32)


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 2}, {"type": "yarn", "factor": 4}, LLAMA3])
def test_both_spellings_give_one_config(scaling):
    old = LLAMA | {"rope_theta": 500000, "rope_scaling": scaling}
    new = transformers.AutoConfig.for_model(**json.loads(json.dumps(old))).to_dict()
    assert "rope_theta" not in new
    assert parse_config(old) == parse_config(new)
    assert parse_config(new).rope.theta == 500000


def test_precedence_among_rope_keys():
    inner = {"type": "linear", "rope_type": "yarn", "factor": 2, "rope_theta": 7, TRAINED: 100}
    rope = parse_config(LLAMA | {"rope_theta": 9, "rope_scaling": inner, TRAINED: 200}).rope
    assert (type(rope), rope.theta, rope.trained_length) == (YarnRope, 7, 200)


@pytest.mark.parametrize("name", ["su", "yarn", "longrope"])
def test_phi3_names_for_longrope(name):
    rope = parse_config({"model_type": "phi3", **SIZES, "rope_scaling": {"type": name, TRAINED: 99, **FACTORS}}).rope
    assert (type(rope), rope.trained_length) == (LongRope, 4096)


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        (None, 2048),
        ({"type": "linear", "factor": 2.5}, 5120),
        ({"type": "linear", "factor": 4, TRAINED: 512}, 2048),
        ({"type": "dynamic", "factor": 2, TRAINED: 512}, 4096),
        ({"type": "yarn", "factor": 4}, 8192),
        ({"type": "yarn", "factor": 4, TRAINED: 512}, 2048),
        ({"type": "yarn", "factor": 4, TRAINED: 1024}, 4096),
        ({"type": "yarn", "factor": None, TRAINED: 512}, 2048),
        (LLAMA3, 2048),
        ({"type": "longrope", TRAINED: 512, **FACTORS}, 2048),
    ],
)
def test_context_limit_and_spelling_it_again(scaling, limit):
    config = parse_config(LLAMA | {"rope_scaling": scaling})
    assert config.context_limit == limit
    assert parse_config(config_as_json(config)) == config


def test_windows_follow_each_family(caplog):
    def windows(family, **keys):
        return parse_config({"model_type": family, **SIZES, "sliding_window": 9, **keys}).windows

    alternating = ["sliding_attention", "full_attention"] * 2
    assert windows("mistral") == windows("phi3") == windows("mixtral", layer_types=alternating) == (9, 9, 9, 9)
    assert windows("qwen2", max_window_layers=1) == (None,) * 4
    assert windows("qwen2", max_window_layers=1, use_sliding_window=True) == (None, 9, 9, 9)
    assert windows("qwen3", use_sliding_window=True, layer_types=alternating) == (9, None, 9, None)
    assert windows("mistral", layer_types=alternating) == (9, None, 9, None)
    assert windows("llama") == (None,) * 4
    assert "sliding_window is ignored" in caplog.text


@pytest.mark.parametrize("scaling", ["linear:10", " Linear : 10 ", '{"type": "linear", "factor": 10}'])
@pytest.mark.parametrize(
    "theta", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
def test_override_keeps_theta_and_stretches_the_limit(scaling, theta):
    config = parse_config(LLAMA | theta, scaling)
    assert (config.rope, config.context_limit) == (LinearRope(size=8, theta=5e5, factor=10), 20480)
    assert config == parse_config(LLAMA | theta, {"rope_type": "linear", "factor": 10})


def test_override_of_a_scaled_checkpoint(caplog):
    stretched = parse_config(LLAMA | {"rope_scaling": LLAMA3}, "llama3:16")
    assert (type(stretched.rope), stretched.rope.factor, stretched.context_limit) == (Llama3Rope, 16, 8192)
    assert not caplog.text
    assert type(parse_config(LLAMA | {"rope_scaling": LLAMA3}, "linear:2").rope) is LinearRope
    assert "replaces this checkpoint's own llama3" in caplog.text


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ("10", "TYPE:FACTOR"),
        ("linear:ten", "TYPE:FACTOR"),
        ("linear:nan", "factor must be"),
        ("linear:0.5", "factor must be"),
        ("cubic:2", "'cubic' is not supported"),
        ("llama3:8", "low_freq_factor is missing"),
        ("{'type': 'linear'}", "not valid JSON"),
        ({"factor": 2}, "rope_type is missing"),
        ({"type": "linear", "factr": 2}, "no setting 'factr'"),
    ],
)
def test_bad_overrides(scaling, message):
    with pytest.raises(MinillmError, match=message):
        parse_config(LLAMA, scaling)


def test_gpt2_has_no_rope_to_scale():
    with pytest.raises(MinillmError, match="no RoPE"):
        parse_config(GPT2, "linear:2")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (SIZES, "model_type is missing"),
        (LLAMA | {"model_type": "qwen2_moe"}, "'qwen2_moe' is not supported"),
        (LLAMA | {"hidden_size": "256"}, "hidden_size must be a whole number"),
        (LLAMA | {"hidden_size": 250}, "cannot be split"),
        (LLAMA | {"num_hidden_layers": True}, "num_hidden_layers must be"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers must be"),
        (LLAMA | {"num_key_value_heads": 5}, "cannot be shared evenly"),
        (LLAMA | {"head_dim": 7}, "even number"),
        (LLAMA | {"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
        (LLAMA | {"tie_word_embeddings": "false"}, "true or false"),
        (LLAMA | {"hidden_act": "relu2"}, "'relu2' is not supported"),
        (LLAMA | {"rope_theta": 0}, "rope_theta must be"),
        (LLAMA | {"partial_rotary_factor": 0.5, "rope_scaling": LLAMA3}, "not supported for llama"),
        (LLAMA | {"rope_scaling": "linear"}, "must be an object"),
        (LLAMA | {"rope_scaling": {"type": "mrope"}}, "'mrope' is not supported"),
        (LLAMA | {"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, "must be above"),
        (LLAMA | {"rope_scaling": {"type": "longrope", **FACTORS, "long_factor": [1]}}, "list of 4"),
        (LLAMA | {"rope_scaling": LLAMA3, "rope_parameters": {"rope_theta": 5e5}}, "has both"),
        (LLAMA | {"rope_parameters": {"full_attention": {"rope_theta": 5e5}}}, "no setting 'full_attention'"),
        (LLAMA | {"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok must be"),
        (LLAMA | {"model_type": "mistral", "sliding_window": 0}, "sliding_window must be"),
        (QWEN | {"layer_types": ["sliding_attention"] * 4}, "no sliding window is in use"),
        (QWEN | {"layer_types": ["linear_attention"] * 4}, "layer_types must name"),
        (GPT2 | {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(MinillmError, match=message):
        parse_config(values)


ODD = [None, True, -1, 0, 1, 3, 10**400, 0.5, 1e300, "", "a\nb", [], [[]], {}, {"type": []}]
ODD_VALUES = st.sampled_from(ODD)
RICH = QWEN | {"use_sliding_window": True, "layer_types": None, "head_dim": 8, TRAINED: 9, "rope_theta": 9}
YARN = {"type": "yarn", "factor": 2, "beta_fast": 9, "mscale": 1, "mscale_all_dim": 1, "truncate": True, TRAINED: 9}


@settings(deadline=None, derandomize=True, max_examples=300)
@given(
    outer=st.dictionaries(st.sampled_from([*RICH, "rope_scaling", "sliding_window"]), ODD_VALUES, max_size=1),
    inner=st.dictionaries(st.sampled_from(list(YARN)), ODD_VALUES, max_size=1),
    override=st.sampled_from([None, "dynamic:2"]),
)
def test_any_value_parses_or_is_refused_in_one_line(outer, inner, override):
    try:
        outcome = parse_config(RICH | {"rope_scaling": YARN | inner} | outer, override).rope.frequencies(0)
    except MinillmError as error:
        outcome = str(error)
    assert "\n" not in outcome if isinstance(outcome, str) else outcome.isfinite().all()


def test_parameter_count_of_qwen_14b():
    shape = {"vocab_size": 152064, "hidden_size": 5120, "intermediate_size": 13696, "num_hidden_layers": 40}
    config = parse_config(QWEN | shape | {"num_attention_heads": 40, "num_key_value_heads": 40})
    with torch.device("meta"):
        assert sum(each.numel() for each in Transformer(config).parameters()) == 14_167_290_880


def test_generation_defaults_come_from_one_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"eos_token_id": 2, "top_k": 7}))
    assert read_generation_defaults(tmp_path) == {"eos_token_id": 2, "top_k": 7}
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6}')
    assert read_generation_defaults(tmp_path) == {"temperature": 0.6}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": "2"}')
    with pytest.raises(MinillmError, match="eos_token_id must be"):
        read_generation_defaults(tmp_path)


GEMMA3 = {"model_type": "gemma3_text", **SIZES, "num_hidden_layers": 7, "sliding_window": 9}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    "old",
    [
        GEMMA3 | {"rope_theta": 7e5, "rope_local_base_freq": 300, "rope_scaling": LINEAR, "sliding_window_pattern": 3},
        {"model_type": "gemma3", "text_config": GEMMA3 | {"rope_scaling": LINEAR}},
        {"model_type": "gpt_neox", **SIZES, "rotary_pct": 0.5, "rotary_emb_base": 300},
    ],
    ids=lambda old: old["model_type"],
)
def test_both_spellings_of_a_familys_own_rope_keys(old):
    new = transformers.AutoConfig.for_model(**json.loads(json.dumps(old))).to_dict()
    assert parse_config(old) == parse_config(new) == parse_config(config_as_json(parse_config(old)))


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gemma3", "gpt_neox", "olmo2"])
def test_any_value_of_a_familys_own_keys_parses_or_is_refused(family):
    name = TEXT_TOWERS.get(family, family)
    keys = [*FAMILIES[name].read_keys, *FAMILIES[name].only_values, "model_type"]
    changes = [{key: value} for key in keys for value in ODD]
    changes += [{"rope_parameters": {"full_attention": value}} for value in ODD]
    changes += [{"rope_scaling": LINEAR | {key: value}} for key in (*LINEAR, TRAINED) for value in ODD]
    for change in changes:
        values = SIZES | {"model_type": name, "num_attention_heads": 8} | change
        with suppress(MinillmError):
            config = parse_config(values if name == family else {"model_type": family, "text_config": values})
            assert all(rope.frequencies(0).isfinite().all() for rope in config.ropes), change


def test_gemma3s_length_counts_its_own_stretch():
    stretched = GEMMA3 | {"rope_scaling": LINEAR}
    assert parse_config(stretched).context_limit == 131_072
    assert (
        parse_config(stretched, "linear:16").context_limit == parse_config(GEMMA3, "linear:2").context_limit == 262_144
    )


def test_windowed_layers_take_no_rope_that_depends_on_the_length():
    with pytest.raises(MinillmError, match="may not depend on the length"):
        parse_config(GEMMA3 | {"rope_parameters": {"sliding_attention": {"rope_type": "dynamic", "factor": 2}}})


def test_a_text_tower_ends_on_the_tokens_of_the_whole_model(tmp_path):
    values = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {"bos_token_id": 2, "eos_token_id": 1}}
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert read_generation_defaults(tmp_path) == {"bos_token_id": 2, "eos_token_id": [1, 106]}
