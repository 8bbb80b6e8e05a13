"""The models that are timed: real ones from the Hub, and random weights in real shapes.

`python -m scripts.models SHAPE FOLDER` writes one of the shapes.
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from minillm.checkpoint.find import find
from minillm_kernels import devices

transformers.utils.logging.disable_progress_bar()

REAL = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
}


def _shape(
    family: str, vocab: int, width: int, mlp: int, layers: int, heads: int, kv: int, size: int
) -> dict[str, Any]:
    return {
        "model_type": family,
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "head_dim": size,
        "max_position_embeddings": 131_072,
        "rope_theta": 500_000.0,
        "tie_word_embeddings": width < 4096,
    }


_GEMMA3 = {"sliding_window": 512, "rope_theta": 1e6}
_UNTIED = {"tie_word_embeddings": False}
SHAPES = {
    "Qwen2.5-0.5B-shape": _shape("qwen2", 151_936, 896, 4864, 24, 14, 2, 64),
    "Qwen3-0.6B-shape": _shape("qwen3", 151_936, 1024, 3072, 28, 16, 8, 128),
    "Llama-3.2-1B-shape": _shape("llama", 128_256, 2048, 8192, 16, 32, 8, 64),
    "Llama-3.1-8B-layers": _shape("llama", 16_384, 4096, 14_336, 4, 32, 8, 128),  # 4 GB in float32
    "Llama-3.1-8B-shape": _shape("llama", 128_256, 4096, 14_336, 32, 32, 8, 128),
    "Gemma-2-2B-shape": _shape("gemma2", 256_000, 2304, 9216, 26, 8, 4, 256),
    "Gemma-3-1B-shape": _shape("gemma3_text", 262_144, 1152, 6912, 26, 4, 1, 256) | _GEMMA3,
    "Pythia-160M-shape": {
        "model_type": "gpt_neox",
        "vocab_size": 50_304,
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "max_position_embeddings": 131_072,
    },
    "OLMo-2-1B-shape": _shape("olmo2", 100_352, 2048, 8192, 16, 16, 16, 128) | _UNTIED,
    "toy-shape": _shape("llama", 320, 64, 96, 2, 4, 2, 16),  # for trying the benchmarks themselves
}


def checkpoint(name: str, scratch: Path) -> Path:
    """The folder of a name from the two tables, or of any model that minillm can find."""
    if name not in SHAPES:
        return find(REAL.get(name, name), None)
    if not (folder := scratch / name).exists():
        torch.manual_seed(0)
        with torch.device(devices.GPU if torch.cuda.is_available() else "cpu"):
            config = transformers.AutoConfig.for_model(**SHAPES[name])
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.cpu().save_pretrained(folder)
        _write_tokenizer(folder)
    return folder


def _write_tokenizer(folder: Path) -> None:
    """Each byte is a token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def random_ids(count: int, vocab_size: int) -> list[int]:
    return torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(count)).tolist()


if __name__ == "__main__":
    print(f"Wrote {checkpoint(sys.argv[1], Path(sys.argv[2])).name}.")
