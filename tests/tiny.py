"""Tiny random checkpoints, written by transformers and built so that a mistake shows.

The weights are large, biases and norms are random, and no two sizes that could be mixed up are equal.
"""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

transformers.utils.logging.disable_progress_bar()

_SHAPE = {
    "vocab_size": 272,  # the tokenizer's 259, and padding
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-3,
}
_GEMMA = _SHAPE | {"sliding_window": 24, "query_pre_attn_scalar": 11}
_GEMMA3 = _GEMMA | {
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 40.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
_SHAPES = {
    "llama": _SHAPE,
    "qwen2": _SHAPE,
    "qwen3": _SHAPE,
    "mistral": _SHAPE,
    "mixtral": _SHAPE | {"num_local_experts": 12, "num_experts_per_tok": 3, "intermediate_size": 40},
    "phi3": _SHAPE | {"hidden_size": 96},  # transformers checks LongRoPE against width / heads
    "gpt2": {
        "vocab_size": 272,
        "n_embd": 48,
        "n_layer": 2,
        "n_head": 3,
        "n_positions": 2048,
        "layer_norm_epsilon": 1e-3,
    },
    "gemma2": _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA3 | {"final_logit_softcapping": 4.0},
    "gemma3": _GEMMA3,  # its text_config
    "gpt_neox": {
        "vocab_size": 272,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "max_position_embeddings": 2048,
        "rotary_emb_base": 500.0,
        "rotary_pct": 0.5,
        "layer_norm_eps": 1e-3,
    },
    "olmo2": _SHAPE,
}
FAMILIES = list(_SHAPES)
OTHER_BLOCKS = ["gemma2", "gemma3_text", "gpt_neox", "olmo2"]  # with norms after a sublayer, or parallel
PLAIN_BLOCKS = [family for family in FAMILIES if family not in (*OTHER_BLOCKS, "gemma3")]

_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 256, 257, 258
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_checkpoint(folder, family="llama", *, tokenizer=False, **config_overrides) -> Path:
    """Write a seeded float32 checkpoint. Overrides are keys of the family's config.json.

    It has no end token, so replies run to their full length. With `tokenizer`, each byte is a token, the template is
    ChatML, and <|im_end|> (258) ends a reply.
    """
    special = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 258 if tokenizer else None}
    values = copy.deepcopy(_SHAPES[family] | special | config_overrides)
    width = values.get("hidden_size") or values["n_embd"]
    if family == "gemma3":
        values = special | {"text_config": values, "vision_config": _VISION, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(family, **values)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config)
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            # Gemma adds the 1 to a norm's weight itself.
            is_gain = parameter.ndim == 1 and name.endswith("weight") and not family.startswith("gemma")
            parameter.normal_(mean=float(is_gain), std=0.3 if parameter.ndim == 1 else 1.5 * width**-0.5)
        if family.startswith("gemma"):  # Scaled up and tied, the embeddings would make every reply repeat one token.
            model.get_input_embeddings().weight *= 0.4
    model.save_pretrained(folder)
    if tokenizer:
        _write_tokenizer(Path(folder))
    return Path(folder)


def reference_model(folder, dtype=torch.float32):
    """The checkpoint in transformers, with the eager attention that can return its maps."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return model.eval().requires_grad_(False)


def edit_config(folder, drop=(), **changes):
    """Change config.json as a user would, by hand."""
    path = Path(folder) / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(kept | changes))


def edit_weights(folder, change):
    """Store `change(tensors by name)` in place of the tensors."""
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in change(load_file(path)).items()}
    path.unlink()  # a loaded reference model may still map the old file
    save_file(tensors, path, metadata={"format": "pt"})


def random_ids(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def reference_reply(reference, ids, n_tokens, **options):
    """transformers' own greedy `generate`, with the logits and attention of each step."""
    inputs = torch.tensor([ids])
    return reference.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        max_new_tokens=n_tokens,
        return_dict_in_generate=True,
        output_logits=True,
        output_attentions=True,
        **options,
    )


def _write_tokenizer(folder):
    vocabulary = {symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": _CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
