"""What becomes of the keys of a config.json that do not go into the Config.

A key that changes what transformers computes is either implemented or refused. One that transformers ignores is ignored
here too: in silence if it is known to be harmless, and otherwise with a notice.
"""

import json
import re
import reprlib

from minillm.checkpoint.families import Family
from minillm.checkpoint.settings import JsonFields

GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "typical_p", "no_repeat_ngram_size", "encoder_repetition_penalty", "bad_words_ids"),
    *("num_beams", "min_length", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"),
    "forced_eos_token_id",
)
# These describe weights, so the stored tensors tell whether they still hold.
QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")

# transformers acts on these in every family. Each has the only value that is implemented here.
ONLY_VALUES = {
    "is_causal": True,
    "is_encoder_decoder": False,
    "attention_chunk_size": None,
    "kv_sharing_modes": None,
    "per_layer_config": None,
    "transformers_weights": None,
}
_HARMLESS = re.compile(
    "|".join(
        [
            r"_.*|model_type|architectures|auto_map|(torch_)?dtype|transformers.*|unsloth_.*|task_specific_params",
            r".*dropout.*|.*_pdrop|initializer_range|gradient_checkpointing|pretraining_tp",  # for training
            r"id2label|label2id|num_labels|problem_type|finetuning_task",  # for other heads than the unembedding
            r"use_cache|cache_implementation|attn_implementation|chunk_size_feed_forward|output_.*|return_dict.*",
            r"torchscript|use_bfloat16|tf_legacy_loss|is_decoder|tie_encoder_decoder|tokenizer_class|.*_token_id",
            r"max_length|early_stopping|length_penalty|diversity_penalty|num_beam_groups|num_return_sequences",
            r"encoder_no_repeat_ngram_size|remove_invalid_values",
            *GENERATION_KEYS,
        ]
    )
)


def check_keys(given: JsonFields, family: Family) -> None:
    """Refuse the keys that change the computation and are not implemented, and give notice of those that are unused."""
    only_values = ONLY_VALUES | dict(family.only_values)
    for key, only in only_values.items():
        if key in given and given.values[key] != only and (only is not None or given.values[key]):
            remedy = "" if only is None else f": minillm implements only {json.dumps(only)}"
            value = json.dumps(given.values[key]) if type(only) is bool else reprlib.repr(given.values[key])
            raise given.error(f"{key}: {value:.60} is not supported{remedy}")

    known = {*family.read_keys, *family.harmless, *only_values, *QUANTISATION_KEYS}
    others = [key for key in given.values if key in given and key not in known and not _HARMLESS.fullmatch(key)]
    if others and not family.ignores_other_keys:
        raise given.error(f"{others[0]!r} may change the computation, and this family neither reads nor ignores it")
    # Exporters write out the switches of other families, which say nothing when they are off.
    given.ignore([key for key in others if given.values[key] is not False and given.values[key] != {}])
