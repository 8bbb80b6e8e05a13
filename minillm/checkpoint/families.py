"""The families, as data. docs/architecture.md says how to add one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from minillm.model.config import NormKind

# Our module -> the checkpoint's modules whose rows it holds, in order. Each {} is a layer's or an expert's number.
Names = Mapping[str, tuple[str, ...]]

_KEYS = {
    "vocab_size": "vocab_size",
    "context_limit": "max_position_embeddings",
    "width": "hidden_size",
    "n_layers": "num_hidden_layers",
    "tied_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "mlp_width": "intermediate_size",
    "activation": "hidden_act",
}
_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}

_NAMES: Names = {
    "token_embed": ("embed_tokens",),
    "layers.{}.attn_norm": ("layers.{}.input_layernorm",),
    "layers.{}.attn.qkv": ("layers.{}.self_attn.q_proj", "layers.{}.self_attn.k_proj", "layers.{}.self_attn.v_proj"),
    "layers.{}.attn.q_norm": ("layers.{}.self_attn.q_norm",),
    "layers.{}.attn.k_norm": ("layers.{}.self_attn.k_norm",),
    "layers.{}.attn.out": ("layers.{}.self_attn.o_proj",),
    "layers.{}.mlp_norm": ("layers.{}.post_attention_layernorm",),
    "layers.{}.mlp.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    "layers.{}.mlp.down": ("layers.{}.mlp.down_proj",),
    "final_norm": ("norm",),
    "unembed": ("lm_head",),
}
_PHI3_NAMES: Names = {
    **_NAMES,
    "layers.{}.attn.qkv": ("layers.{}.self_attn.qkv_proj",),
    "layers.{}.mlp.up": ("layers.{}.mlp.gate_up_proj",),
}
_EXPERT = "layers.{}.block_sparse_moe.experts.{}"
_MIXTRAL_NAMES: Names = {
    **_NAMES,
    "layers.{}.mlp.router": ("layers.{}.block_sparse_moe.gate",),
    "layers.{}.mlp.experts.{}.up": (f"{_EXPERT}.w1", f"{_EXPERT}.w3"),
    "layers.{}.mlp.experts.{}.down": (f"{_EXPERT}.w2",),
}
_STACKED_MIXTRAL_NAMES: Names = {  # the reader numbers the matrices of a stack
    **_NAMES,
    "layers.{}.mlp.router": ("layers.{}.mlp.gate",),
    "layers.{}.mlp.experts.{}.up": ("layers.{}.mlp.experts.gate_up_proj.{}",),
    "layers.{}.mlp.experts.{}.down": ("layers.{}.mlp.experts.down_proj.{}",),
}
_GPT2_NAMES: Names = {
    "token_embed": ("wte",),
    "position_embed": ("wpe",),
    "layers.{}.attn_norm": ("h.{}.ln_1",),
    "layers.{}.attn.qkv": ("h.{}.attn.c_attn",),
    "layers.{}.attn.out": ("h.{}.attn.c_proj",),
    "layers.{}.mlp_norm": ("h.{}.ln_2",),
    "layers.{}.mlp.up": ("h.{}.mlp.c_fc",),
    "layers.{}.mlp.down": ("h.{}.mlp.c_proj",),
    "final_norm": ("ln_f",),
    "unembed": ("lm_head",),
}
_NORMS_AFTER: Names = {
    "layers.{}.attn.out_norm": ("layers.{}.post_attention_layernorm",),  # In Llama, this name is the MLP's input norm.
    "layers.{}.mlp.out_norm": ("layers.{}.post_feedforward_layernorm",),
}
_GEMMA_NAMES: Names = {**_NAMES, **_NORMS_AFTER, "layers.{}.mlp_norm": ("layers.{}.pre_feedforward_layernorm",)}
_NEOX_NAMES: Names = {
    "token_embed": ("embed_in",),
    "layers.{}.attn_norm": ("layers.{}.input_layernorm",),
    "layers.{}.attn.qkv": ("layers.{}.attention.query_key_value",),
    "layers.{}.attn.out": ("layers.{}.attention.dense",),
    "layers.{}.mlp_norm": ("layers.{}.post_attention_layernorm",),
    "layers.{}.mlp.up": ("layers.{}.mlp.dense_h_to_4h",),
    "layers.{}.mlp.down": ("layers.{}.mlp.dense_4h_to_h",),
    "final_norm": ("final_layer_norm",),
    "unembed": ("lm_head",),
}
_ROPE_BUFFERS = r"(layers\.\d+\.\w+\.)?rotary_emb(_local)?\.\w*inv_freq"


class Design(NamedTuple):
    """The fields of Config that transformers' code decides, with no key in config.json.

    They have no defaults here, since a wrong one may leave every tensor's name and shape right. Gemma 1's files look
    just like Llama's.
    """

    norm: NormKind
    norm_before: bool
    norm_after: bool
    qk_norm: bool
    gated_mlp: bool
    scaled_embeddings: bool


@dataclass(frozen=True, kw_only=True)
class Family:
    """How the checkpoints of one `model_type` name their settings and their tensors."""

    architecture: str  # transformers' class
    design: Design
    keys: Mapping[str, str]  # a field of Config -> its key in config.json
    defaults: Mapping[str, Any]  # for keys that config.json leaves out; a null there is not left out
    fixed: Mapping[str, Any] = field(default_factory=dict)  # other fields of Config that the family decides
    aliases: Mapping[str, str] = field(default_factory=dict)  # another name for a key, which wins -> that key
    only_values: Mapping[str, Any] = field(default_factory=dict)  # a key -> the one value of it that is implemented
    harmless: tuple[str, ...] = ()  # keys that real files have, and that change nothing
    # True once every key that transformers' code reads for this family is named here. Until then others are refused.
    ignores_other_keys: bool = False
    windows: Literal["none", "all layers", "upper layers", "even layers", "by pattern"] = "none"
    layer_types: bool = False  # whether that key may choose the layers that have the window
    rope: Literal["none", "usual", "rotary keys", "by layer type"] = "usual"  # how config.json spells it
    partial_rotary: bool = False
    rope_types: tuple[str, ...] | None = None  # the only ones that transformers opens, if it limits them

    layouts: tuple[Names, ...] = (_NAMES,)  # any of them loads; the first is saved
    prefix: str = "model."  # before every name but the output head's; a file may leave it out
    other_prefixes: tuple[str, ...] = ()  # that a file may have in its place
    heads: tuple[str, ...] = ("lm_head",)  # what a file may call the output head; the first is saved
    transposed: bool = False  # the matrices of a layer are stored [in, out]
    buffers: str = _ROPE_BUFFERS  # stored, but no weights of the language model

    @property
    def read_keys(self) -> set[str]:
        """The keys of config.json that go into the Config."""
        keys = {*self.keys.values(), *self.defaults, *self.aliases}
        if self.rope != "none":
            keys |= {"rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"}
            keys.add("original_max_position_embeddings")
        if self.windows != "none":
            keys.add("sliding_window")
        if self.layer_types:
            keys.add("layer_types")
        return keys


_LLAMA_DESIGN = Design(
    norm="rms", norm_before=True, norm_after=False, qk_norm=False, gated_mlp=True, scaled_embeddings=False
)
_GPT_DESIGN = _LLAMA_DESIGN._replace(norm="layer", gated_mlp=False)
_GEMMA_DESIGN = _LLAMA_DESIGN._replace(norm="rms_plus_one", norm_after=True, scaled_embeddings=True)

_LLAMA = {"hidden_act": "silu", "rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
_QWEN = _LLAMA | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_MISTRAL = _LLAMA | {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_GEMMA = {  # A text_config leaves out even the sizes, where they are these.
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA_KEYS = _KEYS | _ATTENTION_BIAS | {"activation": "hidden_activation", "logit_cap": "final_logit_softcapping"}

FAMILIES = {
    "llama": Family(
        architecture="LlamaForCausalLM",
        design=_LLAMA_DESIGN,
        keys=_KEYS | _ATTENTION_BIAS | {"mlp_bias": "mlp_bias"},
        defaults=_LLAMA,
        harmless=("is_llama_config",),
        ignores_other_keys=True,
    ),
    "qwen2": Family(
        architecture="Qwen2ForCausalLM",
        design=_LLAMA_DESIGN,
        keys=_KEYS,
        defaults=_QWEN,
        fixed={"qkv_bias": True},
        windows="upper layers",
        layer_types=True,
        ignores_other_keys=True,
    ),
    "qwen3": Family(
        architecture="Qwen3ForCausalLM",
        design=_LLAMA_DESIGN._replace(qk_norm=True),
        keys=_KEYS | _ATTENTION_BIAS,
        defaults=_QWEN | {"head_dim": 128},
        windows="upper layers",
        layer_types=True,
        ignores_other_keys=True,
    ),
    "mistral": Family(
        architecture="MistralForCausalLM",
        design=_LLAMA_DESIGN,
        keys=_KEYS,
        defaults=_MISTRAL | {"sliding_window": 4096},
        layer_types=True,
        windows="all layers",
        ignores_other_keys=True,
    ),
    "mixtral": Family(
        architecture="MixtralForCausalLM",
        design=_LLAMA_DESIGN,
        keys=_KEYS | {"n_experts": "num_local_experts", "experts_per_token": "num_experts_per_tok"},
        defaults=_MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_local_experts": 8, "num_experts_per_tok": 2},
        windows="all layers",
        aliases={"num_experts": "num_local_experts"},
        harmless=("router_aux_loss_coef", "router_jitter_noise"),
        layouts=(_MIXTRAL_NAMES, _STACKED_MIXTRAL_NAMES),
        ignores_other_keys=True,
    ),
    "phi3": Family(
        architecture="Phi3ForCausalLM",
        design=_LLAMA_DESIGN,
        keys=_KEYS,
        defaults=_LLAMA
        | {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        windows="all layers",
        partial_rotary=True,
        rope_types=("default", "longrope"),
        layouts=(_PHI3_NAMES,),
        ignores_other_keys=True,
    ),
    "gpt2": Family(
        architecture="GPT2LMHeadModel",
        design=_GPT_DESIGN,
        keys={
            "vocab_size": "vocab_size",
            "context_limit": "n_positions",
            "width": "n_embd",
            "n_layers": "n_layer",
            "tied_embeddings": "tie_word_embeddings",
            "norm_eps": "layer_norm_epsilon",
            "n_heads": "n_head",
            "mlp_width": "n_inner",
            "activation": "activation_function",
        },
        defaults={
            "n_positions": 1024,
            "tie_word_embeddings": True,
            "layer_norm_epsilon": 1e-5,
            "n_inner": None,
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        fixed={"qkv_bias": True, "out_bias": True, "mlp_bias": True},
        rope="none",
        aliases={
            "hidden_size": "n_embd",
            "max_position_embeddings": "n_positions",
            "num_attention_heads": "n_head",
            "num_hidden_layers": "n_layer",
        },
        only_values={"add_cross_attention": False},
        harmless=(
            *("n_ctx", "reorder_and_upcast_attn", "summary_activation", "summary_proj_to_labels", "summary_type"),
            "summary_use_proj",
        ),
        layouts=(_GPT2_NAMES,),
        prefix="transformer.",
        transposed=True,
        buffers=r"h\.\d+\.attn\.(bias|masked_bias)",
        ignores_other_keys=True,
    ),
    "gemma2": Family(
        architecture="Gemma2ForCausalLM",
        design=_GEMMA_DESIGN,
        keys=_GEMMA_KEYS,
        defaults=_GEMMA
        | {"vocab_size": 256000, "max_position_embeddings": 8192, "rope_theta": 1e4}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        only_values={"use_bidirectional_attention": False},
        harmless=("hidden_act",),
        windows="even layers",
        layer_types=True,
        layouts=(_GEMMA_NAMES,),
        ignores_other_keys=True,
    ),
    "gemma3_text": Family(
        architecture="Gemma3ForCausalLM",
        design=_GEMMA_DESIGN._replace(qk_norm=True),
        keys=_GEMMA_KEYS,
        defaults=_GEMMA
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6}
        | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        only_values={"use_bidirectional_attention": False},
        harmless=("hidden_act",),
        windows="by pattern",
        layer_types=True,
        rope="by layer type",
        layouts=(_GEMMA_NAMES,),
        other_prefixes=("language_model.model.", "model.language_model.", "language_model."),
        heads=("lm_head", "language_model.lm_head"),
        buffers=rf"{_ROPE_BUFFERS}|(vision_tower|multi_modal_projector)\..*",
        ignores_other_keys=True,
    ),
    "gpt_neox": Family(
        architecture="GPTNeoXForCausalLM",
        design=_GPT_DESIGN,
        keys={field: key for field, key in _KEYS.items() if field not in ("n_kv_heads", "head_size")}
        | _ATTENTION_BIAS
        | {"norm_eps": "layer_norm_eps", "parallel": "use_parallel_residual"},
        defaults={
            "hidden_act": "gelu",
            "max_position_embeddings": 2048,
            "layer_norm_eps": 1e-5,
            "attention_bias": True,
            "use_parallel_residual": True,
            "rotary_emb_base": 1e4,
            "rotary_pct": 0.25,
        },
        fixed={"mlp_bias": True, "qkv_by_head": True},
        only_values={"head_dim": None},  # It would change RoPE's size, and no other.
        rope="rotary keys",
        partial_rotary=True,
        layouts=(_NEOX_NAMES,),
        prefix="gpt_neox.",
        heads=("embed_out", "lm_head"),
        buffers=rf"{_ROPE_BUFFERS}|layers\.\d+\.attention\.(bias|masked_bias)",
        ignores_other_keys=True,
    ),
    "olmo2": Family(
        architecture="Olmo2ForCausalLM",
        design=_LLAMA_DESIGN._replace(norm_before=False, norm_after=True, qk_norm=True),
        keys=_KEYS | _ATTENTION_BIAS,
        defaults=_LLAMA | {"rms_norm_eps": 1e-5},
        fixed={"qk_norm_across_heads": True},
        layouts=({**_NAMES, **_NORMS_AFTER},),
        ignores_other_keys=True,
    ),
}
# The model_type of a multimodal checkpoint -> the family of its text tower, which is all that is loaded.
TEXT_TOWERS = {"gemma3": "gemma3_text"}
