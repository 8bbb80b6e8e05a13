"""transformers and llama.cpp, each driven as cheaply as it allows."""

import copy
import json
import re
import subprocess
from collections.abc import Callable, Collection, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import minillm
from minillm.checkpoint import layout
from minillm.checkpoint.families import FAMILIES
from minillm.model import Transformer
from minillm_kernels.products import full_precision
from scripts.measure import require

transformers.utils.logging.disable_progress_bar()

LONG_PROMPT = 2000  # takes so long that a run to warm up changes nothing


class Transformers:
    """A bare loop over the model, which is faster than `generate`. SDPA, unless attention is wanted."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.model.to(device)
        self.usual_attention = self.model.config._attn_implementation  # eager for Gemma 2, whose cap SDPA lacks
        # Releases name the argument differently, and swallow the name that they do not know.
        self.cache_argument = "cache" if "cache" in signature(self.model.forward).parameters else "past_key_values"

    @torch.inference_mode()
    def run(self, ids: Sequence[int], cache: Any = None, n_logits: int = 1, attentions: bool = False) -> Any:
        inputs = torch.tensor([ids], device=self.model.device)
        return self.model(inputs, logits_to_keep=n_logits, output_attentions=attentions, **{self.cache_argument: cache})

    def exact_logits(self, ids: Sequence[int], n_logits: int) -> Tensor:
        """Run in float32. The weights are widened in place and narrowed again, so no second model is held."""
        dtype = self.model.dtype
        self._cast_weights(torch.float32)
        with full_precision(self.model.device):
            logits: Tensor = self.run(ids, n_logits=n_logits).logits
        self._cast_weights(dtype)
        return logits

    def _cast_weights(self, dtype: torch.dtype) -> None:
        # The module's own `to` would also round RoPE's frequencies.
        for module in self.model.modules():
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)

    def prefill(self, ids: Sequence[int]) -> Any:
        cache = transformers.DynamicCache(config=self.model.config)
        self.run(ids, cache)
        require(cache.get_seq_length() == len(ids), "transformers did not fill its cache")
        return cache

    def decode(
        self,
        cache: Any,
        token: int,
        max_tokens: int,
        top_k: int = 0,
        end_ids: Collection[int] = (),
        stop: Callable[[list[int]], bool] = lambda reply: False,
        eager: bool = False,
    ) -> tuple[list[int], list[Tensor]]:
        """Return the greedy reply and each step's [layer, head, k] strongest keys. The cache stays as it is."""
        reply: list[int] = []
        strongest = []
        cache = copy.copy(cache)  # A windowed layer drops old keys, and so could not be cropped back.
        cache.layers = list(map(copy.copy, cache.layers))
        if top_k or eager:
            self.model.set_attn_implementation("eager")
        while len(reply) < max_tokens and not (reply and (token in end_ids or stop(reply))):
            out = self.run([token], cache, attentions=top_k > 0)
            reply.append(token := int(out.logits[0, -1].argmax()))
            if top_k:
                strongest.append(torch.cat(out.attentions)[:, :, -1].topk(top_k).indices)
        self.model.set_attn_implementation(self.usual_attention)
        return reply, strongest


def check_logits(model: Transformer, peer: Transformers, ids: list[int]) -> None:
    """Ours must be within 1e-3 of float32 transformers, or as near as the peer is: in prefill and in decoding."""
    n_decoded, cache = 8, model.new_cache()
    minillm.generate(model, ids[: -2 * n_decoded], max_tokens=1, cache=cache)
    pieces = [ids[-2 * n_decoded : -n_decoded], *([token] for token in ids[-n_decoded:])]
    ours = torch.cat([model(torch.tensor([piece]), cache=cache) for piece in pieces], dim=1)
    truth = peer.exact_logits(ids, 2 * n_decoded)
    theirs = peer.run(ids, n_logits=2 * n_decoded).logits.float()
    ours_off, theirs_off = (ours - truth).abs(), (theirs - truth).abs()
    require(
        ours_off.max() < 1e-3 or ours_off.mean() <= theirs_off.mean(), f"our logits are off by {ours_off.max():.2g}"
    )


GGUF_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


class LlamaCpp:
    """`llama-bench` on the same weights in the same precision. It times random tokens, so it needs no vocabulary."""

    FAMILIES = ("llama", "qwen2", "qwen3")  # whose GGUF files this can write

    def __init__(self, program: Path, model: Transformer, path: Path) -> None:
        import gguf

        config, self.command = model.config, [str(program), "-m", str(path), "-t", str(torch.get_num_threads())]
        if model.dtype == torch.float32:
            self.command += ["-ctk", "f32", "-ctv", "f32"]
        writer = gguf.GGUFWriter(path, config.family)
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.context_limit)
        writer.add_embedding_length(config.width)
        writer.add_feed_forward_length(config.mlp_width)
        writer.add_block_count(config.n_layers)
        writer.add_head_count(config.n_heads)
        writer.add_head_count_kv(config.n_kv_heads)
        writer.add_key_length(config.head_size)
        writer.add_value_length(config.head_size)
        writer.add_layer_norm_rms_eps(config.norm_eps)
        for name, tensor in layout.views(model, FAMILIES[config.family].layouts[0]).items():
            *_, module, kind = name.split(".")
            name = "".join(f"blk.{layer}." for layer in re.findall(r"\d+", name)) + f"{GGUF_NAMES[module]}.{kind}"
            if tensor.ndim == 2 and tensor.dtype == torch.bfloat16:
                writer.add_tensor(name, tensor.view(torch.int16).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
            else:
                writer.add_tensor(name, (tensor if tensor.ndim == 2 else tensor.float()).numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def seconds(self, n_prompt: int, n_decoded: int, depth: int, rounds: int) -> float:
        """The better of flash attention on and off."""
        test = f"-p {n_prompt} -n {n_decoded} -d {depth} -r {rounds} -fa 0,1 -o json".split()
        test += ["--no-warmup"] * (n_prompt > LONG_PROMPT)
        results = json.loads(subprocess.run([*self.command, *test], capture_output=True, check=True).stdout)
        return min(float(torch.tensor(each["samples_ns"]).double().quantile(0.5)) for each in results) / 1e9
